"""Selecting a gate's threshold so that its false-positive rate is within the budget, with a stated confidence.

The threshold is an order statistic of the scores of benign images with distinct prompts. If at most k of n exceed it,
the Clopper-Pearson bound for k of n holds, provided that k was fixed beforehand. The test split is therefore examined
in two stages of fixed size, which divide the error probability between them. Most gates stop at the first.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from saco.core.bounds import compute_min_sample_size, compute_upper_bound

FIRST_STAGE_ERROR_FRACTION = 0.7
SECOND_STAGE_SIZE_FACTOR = 3
# A higher threshold would cost recall. With noisy labels, a benign image above the lower limit is often mislabelled,
# so the second stage is worth its cost.
MAX_THRESHOLD, MAX_FIRST_THRESHOLD_WITH_NOISY_LABELS = 0.35, 0.15
FALSE_POSITIVE_MARGIN_FACTOR = 4  # a probe that flags one hard negative will score some other one far higher


@dataclass(frozen=True)
class Stage:
    """One examination of the test split: its number of benign images, its confidence, and the highest threshold."""

    image_count: int
    confidence: float
    max_threshold: float


@dataclass(frozen=True)
class ThresholdSelection:
    """A threshold, and the number of false positives that its bound allows for at `confidence`."""

    threshold: float
    allowed_count: int
    confidence: float
    bound: float


def compute_margin(max_negative_score: float, headroom: float) -> float:
    """Return the margin of a secondary probe, from its highest score for a negative image of the validation split."""
    return max(max(max_negative_score, FALSE_POSITIVE_MARGIN_FACTOR * max_negative_score) + headroom, 0)


def plan_stages(budget: float, confidence: float, has_noisy_labels: bool) -> tuple[Stage, Stage]:
    error_probability = 1 - confidence
    first_confidence = 1 - FIRST_STAGE_ERROR_FRACTION * error_probability
    second_confidence = 1 - (1 - FIRST_STAGE_ERROR_FRACTION) * error_probability
    first_count = compute_min_sample_size(budget, first_confidence)
    first_limit = MAX_FIRST_THRESHOLD_WITH_NOISY_LABELS if has_noisy_labels else MAX_THRESHOLD
    return (
        Stage(first_count, first_confidence, first_limit),
        Stage(SECOND_STAGE_SIZE_FACTOR * first_count, second_confidence, MAX_THRESHOLD),
    )


def bound_threshold(scores: NDArray[np.floating], threshold: float, confidence: float) -> ThresholdSelection:
    """Bound the false-positive rate of a `threshold` that does not depend on the benign images' `scores`."""
    count = int((scores > threshold).sum())
    return ThresholdSelection(threshold, count, confidence, compute_upper_bound(count, len(scores), confidence))


def select_threshold(scores: NDArray[np.floating], budget: float, stage: Stage) -> ThresholdSelection:
    """Return the lowest threshold from 0 up that meets `budget`, or else the stage's highest, which does not."""
    allowed_count = -1
    while compute_upper_bound(allowed_count + 1, len(scores), stage.confidence) <= budget:
        allowed_count += 1
    if allowed_count >= 0:
        threshold = max(float(np.sort(scores)[-1 - allowed_count]), 0.0)
        if threshold <= stage.max_threshold:
            bound = compute_upper_bound(allowed_count, len(scores), stage.confidence)
            return ThresholdSelection(threshold, allowed_count, stage.confidence, bound)
    # The highest score within the limit flags the same images as the limit, and costs less recall.
    threshold = float(scores[scores <= stage.max_threshold].max(initial=0))
    return bound_threshold(scores, threshold, stage.confidence)
