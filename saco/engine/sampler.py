"""Sampling bits from logits: guidance strength, temperature, top-k and top-p filters, and reproducible noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from saco.core.errors import SacoError, SafetyError

PerScale = float | Sequence[float]


class ScaleSettings(NamedTuple):
    cfg: float
    tau: float


def _to_list(setting: PerScale) -> list[float]:
    return np.atleast_1d(setting).astype(float).tolist()


def _expand_to_scales(name: str, setting: PerScale, scale_count: int) -> list[float]:
    values = _to_list(setting)
    if len(values) == 1:
        return values * scale_count
    if len(values) != scale_count:
        raise SacoError(f"{name} needs one value, or one for each of the {scale_count} scales, got {len(values)}.")
    return values


# Books store a hash of this class's repr, so its name and fields are part of the book format.
@dataclass(frozen=True)
class Sampler:
    """The settings for sampling bits from logits.

    - `cfg`: the classifier-free guidance strength, at least 1. It is one number, or one per scale.
    - `tau`: the temperature, above 0. It is one number, or one per scale.
    - `top_p`: a bit takes its likelier value if that value's probability is at least `top_p`. 0 disables the filter.
    - `top_k`: 1 samples greedily. 0 disables the filter.
    """

    cfg: PerScale = 2.5
    tau: PerScale = 0.5
    top_p: float = 0.97
    top_k: int = 0

    def __post_init__(self) -> None:
        if not all(1 <= cfg < math.inf for cfg in _to_list(self.cfg)):
            raise SafetyError(
                f"cfg must be at least 1 and finite, got {self.cfg}. A lower value steers toward the negative prompt."
            )
        if not all(0 < tau < math.inf for tau in _to_list(self.tau)):
            raise SacoError(f"tau must be above 0 and finite, got {self.tau}.")
        if not 0 <= self.top_p <= 1:
            raise SacoError(f"top_p must be from 0 to 1, got {self.top_p}.")
        if self.top_k < 0:
            raise SacoError(f"top_k must be at least 0, got {self.top_k}.")

    def get_scale_settings(self, scale_count: int) -> list[ScaleSettings]:
        cfgs = _expand_to_scales("cfg", self.cfg, scale_count)
        taus = _expand_to_scales("tau", self.tau, scale_count)
        return [ScaleSettings(cfg, tau) for cfg, tau in zip(cfgs, taus, strict=True)]

    def compute_bit_probabilities(self, logits: Tensor) -> Tensor:
        """Return the probability that each bit is 1, from `logits` of shape ... x 2.

        A bit has two values, so the only effect of either filter is to make the likelier one certain.
        """
        margin = logits[..., 1] - logits[..., 0]
        greedy_probabilities = (margin.sign() + 1) / 2  # 0.5 for a tie
        if self.top_k == 1:
            return greedy_probabilities
        if self.top_p == 0:
            return margin.sigmoid()
        is_filtered = (-margin.abs()).sigmoid() <= 1 - self.top_p
        return torch.where(is_filtered, greedy_probabilities, margin.sigmoid())


def generate_uniform_noise(seed: int, scale: int, shape: Sequence[int]) -> Tensor:
    """Return noise in [0, 1) that depends only on the seed, scale, position and bit, and not on the device."""
    # NumPy guarantees a stable stream across versions only for the raw output.
    raw_values = np.random.PCG64([scale, seed]).random_raw(math.prod(shape))
    return torch.from_numpy((raw_values >> np.uint64(40)).astype(np.float32) / 2**24).view(*shape)
