"""The adapter from a plug-in file to a recipe."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError
from saco.core.plugins import load_plugin
from saco.engine.method import Method
from saco.methods.base import Materials, Needs, Recipe


@dataclass(frozen=True)
class _FunctionRecipe(Recipe):
    """The recipe of a plug-in that defines `build(concept, book, **options)`."""

    file: Path
    function: Callable[..., object]
    options: Mapping[str, Any]

    def needs(self) -> Needs:
        return Needs(book="calibrated")

    def build(self, given: Materials) -> Method:
        method = self.function(given.concept, given.book, **self.options)
        if not isinstance(method, Method):
            raise SacoError(f"build in {self.file} must return a saco.Method, got {type(method).__name__}.")
        return method


@dataclass(frozen=True)
class PluginRecipe(Recipe):
    """A method in a `file` that defines `build(concept, book, **options)` or one subclass of `Recipe`."""

    name = "plugin"

    file: Path
    options: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def resolve_plugin(self) -> Recipe:
        plugin = load_plugin(self.file, self.options)
        function = plugin.find_function("build", "concept", "book")
        if function is not None:
            return _FunctionRecipe(self.file, function, self.options)
        return plugin.instantiate_subclass(Recipe, "build(concept, book, **options)")
