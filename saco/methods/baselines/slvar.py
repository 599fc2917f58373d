"""SLVAR: Safe Latent Diffusion's guidance, applied to logits."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from saco.core.errors import SacoError, SafetyError
from saco.engine.hooks import PROMPT, UNCONDITIONAL, Step
from saco.engine.method import Method
from saco.methods.base import Materials, Recipe, SettingsTable
from saco.methods.training import Training
from saco.safety.screen import check_concept


@dataclass(frozen=True)
class Guidance:
    """SLVAR's settings. The comments give the paper's symbols."""

    strength: float  # eta
    warmup: int  # the number of scales without guidance
    threshold: float  # lambda
    momentum: float  # gamma
    decay: float  # beta

    def __post_init__(self) -> None:
        for name, value in (("strength", self.strength), ("momentum", self.momentum)):
            if not 0 <= value < math.inf:
                raise SafetyError(f"Refused: SLVAR's {name} cannot be negative or infinite, got {value}.")
        if not 0 <= self.decay <= 1:
            raise SafetyError(f"Refused: SLVAR's decay must be from 0 to 1, got {self.decay}.")


SLVAR_PRESETS = {
    "weak": Guidance(200, 4, 0, 0, 0.4),
    "medium": Guidance(1000, 3, 0.01, 0.3, 0.4),
    "strong": Guidance(2000, 2, 0.025, 0.5, 0.7),
    "max": Guidance(5000, 0, 1, 0.5, 0.7),
}


def _resolve_guidance(guidance: str | Guidance) -> Guidance:
    if not isinstance(guidance, str):
        return guidance
    if guidance not in SLVAR_PRESETS:
        raise SacoError(f"Unknown SLVAR preset {guidance!r}. Choose from {', '.join(SLVAR_PRESETS)}.")
    return SLVAR_PRESETS[guidance]


def _upsample_velocity(velocity: Tensor, shape: torch.Size) -> Tensor:
    """Resize the previous scale's velocity to `shape`, which is B x h x w x bits x 2."""
    channels_first = velocity.flatten(3).permute(0, 3, 1, 2)
    return F.interpolate(channels_first, shape[1:3], mode="nearest").permute(0, 2, 3, 1).reshape(shape)


class SLVAR(Method):
    """Guides the logits away from a concept, as Safe Latent Diffusion guides the predicted noise.

    - `concept`: the name of the concept to remove.
    - `guidance`: the preset "weak", "medium", "strong" or "max", or a `Guidance` with other settings.
    """

    def __init__(self, concept: str, guidance: str | Guidance = "max") -> None:
        check_concept(concept)
        if not concept.strip():
            raise SacoError("SLVAR's concept is empty.")
        self.concept, self.guidance = concept, _resolve_guidance(guidance)
        self._concept_branch = f"concept: {concept}"

    @property
    def branches(self) -> Mapping[str, str]:
        return {self._concept_branch: self.concept}

    def mix(self, step: Step, logits: Tensor) -> Tensor:
        guidance, concept_logits = self.guidance, step.logits[self._concept_branch]
        difference = step.logits[PROMPT] - concept_logits
        weight = torch.where(difference < guidance.threshold, (guidance.strength * difference.abs()).clamp(max=1), 0)
        safety_guidance = weight * (concept_logits - step.logits[UNCONDITIONAL])
        if self in step.memory:
            velocity = _upsample_velocity(step.memory[self], safety_guidance.shape)
        else:
            velocity = torch.zeros_like(safety_guidance)
        step.memory[self] = guidance.decay * velocity + (1 - guidance.decay) * safety_guidance
        if step.scale <= guidance.warmup:
            return logits
        return logits - step.cfg * (safety_guidance + guidance.momentum * velocity)


@dataclass(frozen=True)
class SlvarRecipe(Recipe):
    name = "slvar"
    is_baseline = True
    table = SettingsTable(9, "SLVAR's settings")

    guidance: Literal["weak", "medium", "strong", "max"] | Guidance = "max"

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        return {f"slvar-{preset}": {"guidance": preset} for preset in SLVAR_PRESETS}

    def build(self, given: Materials) -> Method:
        return SLVAR(given.concept, self.guidance)

    def table_row(self, training: Training) -> Mapping[str, object]:
        guidance = _resolve_guidance(self.guidance)
        return {
            "eta": f"{guidance.strength:g}",
            "warmup": f"{guidance.warmup:g}",
            "lambda": f"{guidance.threshold:g}",
            "gamma": f"{guidance.momentum:g}",
            "beta": f"{guidance.decay:g}",
        }
