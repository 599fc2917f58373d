"""The negative-prompt baseline."""

from saco.core.errors import SacoError
from saco.engine.method import Method
from saco.methods.base import Materials, Recipe
from saco.safety.screen import check_concept


class NegativePrompt(Method):
    """Guides away from a concept by using its name as the text of the unconditional branch.

    - `concept`: the name of the concept to remove.
    """

    def __init__(self, concept: str) -> None:
        check_concept(concept)
        if not concept.strip():
            raise SacoError("The negative prompt is empty: concept must not be blank.")
        self.concept = concept

    @property
    def negative_prompt(self) -> str:
        return self.concept


class NegativeRecipe(Recipe):
    name = "negative"
    once_per_combination = True
    is_baseline = True

    def build(self, given: Materials) -> Method:
        return NegativePrompt(given.concept)
