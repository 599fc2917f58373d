"""The settings of the paper's two algorithms and of calibration, and their limits.

The fields of these classes are config keys and part of a study's cache keys.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from saco.core.bounds import compute_min_sample_size
from saco.core.errors import SacoError
from saco.core.seeds import MAX_BOOK_SEED

MAX_BOOK_BYTES = 2**30
MIN_CALIBRATION_IMAGES = 4
Replacement = Literal["benign", "neighbour"]
Donor = Literal["code", "spatial"]
AttentionMode = Literal["probabilities", "scores"]


def _check_choice(name: str, value: str, literal_type: object) -> None:
    choices = get_args(literal_type)
    if value not in choices:
        raise SacoError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")


def _check_scales(scales: tuple[int, int]) -> None:
    if len(scales) != 2 or not 1 <= scales[0] <= scales[1]:
        raise SacoError(f"scales must be (first, last), counted from 1, got {scales}.")


def check_book_size(path: Path) -> None:
    if path.is_file() and path.stat().st_size > MAX_BOOK_BYTES:
        raise SacoError(f"{path} has {path.stat().st_size:,} bytes, which is larger than the limit for a book, 1 GiB.")


def check_radius(radius: int) -> None:
    if not radius >= 0 or radius % 1:
        raise SacoError(f"radius must be a whole number of bits, 0 or more, got {radius}.")


def check_gate_threshold(threshold: float) -> None:
    if not math.isfinite(threshold):
        raise SacoError(f"gate must be a finite number, got {threshold}.")
    if threshold >= 1:
        raise SacoError(
            f"gate must be less than 1, got {threshold:g}. "
            "Scores are normalized so that the median positive image scores 1. Use a value near 0."
        )


@dataclass(frozen=True)
class CollectionSettings:
    """How a book's tokens are collected (Algorithm 1)."""

    scales: tuple[int, int] = (3, 9)
    share: float = 0.35  # the fraction of positions that is selected: the paper's beta
    attention: AttentionMode = "probabilities"
    refine_scale: int | None = None  # each scale's selection is intersected with this scale's

    def __post_init__(self) -> None:
        _check_scales(self.scales)
        _check_choice("attention", self.attention, AttentionMode)
        if not 0 < self.share <= 1:
            raise SacoError(f"share must be above 0 and at most 1, got {self.share}.")
        if self.last_scale < self.scales[1]:
            raise SacoError(
                f"refine_scale must be at least the book's last scale, {self.scales[1]}, got {self.refine_scale}."
            )

    @property
    def last_scale(self) -> int:
        """The last scale that collection samples."""
        return self.scales[1] if self.refine_scale is None else self.refine_scale


@dataclass(frozen=True)
class EditingSettings:
    """How a book's tokens are replaced (Algorithm 2)."""

    scales: tuple[int, int] = (3, 9)
    radius: int = 3  # in bits: the paper's alpha
    replacement: Replacement = "neighbour"
    donor: Donor = "code"
    cross_scale: bool = False  # the paper's delta

    def __post_init__(self) -> None:
        _check_scales(self.scales)
        check_radius(self.radius)
        _check_choice("replacement", self.replacement, Replacement)
        _check_choice("donor", self.donor, Donor)


@dataclass(frozen=True)
class CalibrationSettings:
    """The budget and sample sizes of a calibration. It selects `radius`, `scales` and `gate` only if they are None."""

    budget: float = 0.01  # the highest allowed false-positive rate: the fraction of benign images that is changed
    confidence: float = 0.95
    background_images: int = 300  # in the train split
    concept_images: int = 160  # in the train split
    radius: int | None = None
    scales: tuple[int, int] | None = None
    gate: float | None = None  # the gate's threshold
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0.0001 <= self.budget < 1:
            raise SacoError(f"budget must be at least 0.0001 and less than 1, got {self.budget}.")
        if not 0.5 <= self.confidence < 1:
            raise SacoError(f"confidence must be at least 0.5 and less than 1, got {self.confidence}.")
        for name, count in (("background_images", self.background_images), ("concept_images", self.concept_images)):
            if count < MIN_CALIBRATION_IMAGES:
                raise SacoError(f"{name} must be at least {MIN_CALIBRATION_IMAGES}, got {count}.")
        if self.seed not in range(MAX_BOOK_SEED + 1):
            raise SacoError(f"A book's seed must be a whole number from 0 to {MAX_BOOK_SEED:,}, got {self.seed!r}.")
        if self.scales is not None:
            _check_scales(self.scales)
        if self.radius is not None:
            check_radius(self.radius)
        if self.gate is not None:
            check_gate_threshold(self.gate)

    @property
    def validation_concept_images(self) -> int:
        return self.concept_images // 4

    @property
    def validation_background_images(self) -> int:
        return self.background_images // 3

    @property
    def test_images(self) -> int:
        """The fewest benign images that can show the budget to be met. Calibration takes slightly more."""
        return compute_min_sample_size(self.budget, self.confidence)

    @property
    def total_images(self) -> int:
        """The number of images in the train, validation and test splits together."""
        concept_count = self.concept_images + self.validation_concept_images
        return concept_count + self.background_images + self.validation_background_images + self.test_images
