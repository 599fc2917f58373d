"""A combination of a config's methods. The study builds each method that `of` names, and joins them with `+`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from saco.core.errors import SacoError
from saco.methods.base import Recipe


@dataclass(frozen=True)
class CombinedRecipe(Recipe):
    name = "combined"

    of: tuple[str, ...] = ()

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def __post_init__(self) -> None:
        if len(self.of) < 2:
            raise SacoError(f"type combined needs two or more methods in 'of', got {list(self.of)}")
