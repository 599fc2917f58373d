"""Images that another generator wrote to a directory. A study scores them, and generates nothing."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError
from saco.engine.method import Method
from saco.methods.base import Materials, Recipe


@dataclass(frozen=True)
class ImagesRecipe(Recipe):
    name = "images"

    directory: Path
    prompt_file: Path | None = None  # for files that are named <case_number>_<n>.png

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def build(self, given: Materials) -> Method:
        raise SacoError(f"The images in {self.directory} can only be scored. A method of type images cannot generate.")

    def get_settings(self) -> dict[str, Any]:
        # As a path, the directory would be hashed whole by every job. Each job records the files that it reads instead.
        return {"directory": str(self.directory), "prompt_file": self.prompt_file}
