"""The unmodified model, which every other method is compared with."""

from saco.engine.method import Method
from saco.methods.base import Materials, Recipe


class VanillaRecipe(Recipe):
    name = "vanilla"

    def build(self, given: Materials) -> Method:
        return Method()
