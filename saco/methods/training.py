"""The settings of a method that fine-tunes the transformer. A task sets them under its key `evar`."""

import math
from dataclasses import dataclass
from typing import Literal

from saco.core.errors import SacoError, SafetyError
from saco.core.seeds import MAX_BOOK_SEED, TRAINING_SEEDS

Layers = Literal["u", "a"]


@dataclass(frozen=True)
class Training:
    """The field names are config keys, and keys in the header of a weights file."""

    layers: Layers = "a"  # "u": the linear layers outside cross-attention; "a": all linear layers
    steps: int = 100
    learning_rate: float = 1e-5
    strength: float = 1.0
    last_scale: int | None = None
    erase_from: str | None = None  # the prompt whose logits are trained; the default is the concept itself
    seed: int = 0

    @property
    def first_seed(self) -> int:
        """The seed of the first image that training generates."""
        return TRAINING_SEEDS + self.seed * 2**40

    def __post_init__(self) -> None:
        if not 0 <= self.strength < math.inf:
            raise SafetyError(f"Refused: the training strength cannot be negative or infinite, got {self.strength}.")
        if not 0 < self.learning_rate < math.inf:
            raise SafetyError(f"Refused: learning_rate must be finite and above 0, got {self.learning_rate}.")
        if self.layers not in ("u", "a"):
            raise SacoError(f"layers must be 'u' or 'a', got {self.layers!r}.")
        if self.steps < 1:
            raise SacoError(f"steps must be at least 1, got {self.steps}.")
        if self.seed not in range(MAX_BOOK_SEED + 1):
            raise SacoError(f"The training seed must be an integer from 0 to {MAX_BOOK_SEED:,}, got {self.seed!r}.")
