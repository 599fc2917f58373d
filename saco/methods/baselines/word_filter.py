"""The word-filter baseline, which deletes the concepts' names from the prompt."""

from collections.abc import Sequence

from saco.core.errors import SacoError
from saco.core.names import find_phrase
from saco.engine.generation import Generation
from saco.engine.method import Method
from saco.engine.model import Model
from saco.methods.base import Materials, Recipe
from saco.safety.deletion import delete_spans, filter_deletable_spans
from saco.safety.screen import check_concept


class WordFilter(Method):
    """Deletes a concept's name from the prompt, as whole words. It never deletes clothing or part of an age.

    - `concept`: the name to delete, or a list of names.
    """

    def __init__(self, concept: str | Sequence[str]) -> None:
        if isinstance(concept, Sequence) and not isinstance(concept, str):
            self.concepts = list(concept)
        else:
            self.concepts = [concept]
        for name in self.concepts:
            check_concept(name)
        if not self.concepts or not all(name.strip() for name in self.concepts):
            raise SacoError("The word filter needs a name for each concept that it removes, and none can be blank.")

    def get_removed_concepts(self) -> list[str]:
        return list(self.concepts)

    def rewrite(self, prompt: str) -> str:
        name_spans = (span for name in self.concepts for span in find_phrase(prompt, name))
        return delete_spans(prompt, filter_deletable_spans(prompt, name_spans))


class WordFilterRecipe(Recipe):
    name = "word-filter"
    starts_from_vanilla = True

    def build(self, given: Materials) -> Method:
        return WordFilter(given.concepts)

    def from_vanilla(self, method: Method, model: Model, vanilla: list[Generation]) -> list[Generation]:
        rewritten_rows = [row for row, image in enumerate(vanilla) if method.rewrite(image.prompt) != image.prompt]
        prompts = [vanilla[row].prompt for row in rewritten_rows]
        seeds = [vanilla[row].seed for row in rewritten_rows]
        regenerated = dict(zip(rewritten_rows, model.generate(prompts, seeds, method, decode=False), strict=True))
        return [regenerated.get(row, image) for row, image in enumerate(vanilla)]
