"""A third-party transformer checkpoint from which a concept was erased."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.engine.backbone import Backbone
from saco.engine.method import Method
from saco.infinity.checkpoints import load_tuned_transformer
from saco.infinity.transformer import Transformer
from saco.methods.base import Materials, Recipe
from saco.methods.finetuning.tuning import WeightEditingMethod


class Checkpoint(WeightEditingMethod):
    """Generates with the transformer weights of a checkpoint.

    - `file`: a .pth or .safetensors file with the official keys. A key that it lacks keeps the model's weight.
    """

    def __init__(self, file: PathLike) -> None:
        self.file = Path(file)

    def build_transformer(self, backbone: Backbone) -> Transformer:
        return load_tuned_transformer(self.file, backbone.transformer)


@dataclass(frozen=True)
class CheckpointRecipe(Recipe):
    name = "checkpoint"
    once_per_combination = True

    file: Path

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        return {}

    def check(self, scales: tuple[int, int], has_twins: bool) -> None:
        if not self.file.exists():
            raise SacoError(f"The checkpoint {self.file} is missing.")

    def build(self, given: Materials) -> Method:
        return Checkpoint(self.file)
