"""Selecting SaCo's radius and scales to meet a false-positive budget.

SaCo changes an image exactly when a token of the vanilla image matches the book, so no edit has to be run.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations_with_replacement, takewhile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from saco.books.entry import ConceptEntry
from saco.books.masks import Mask
from saco.books.matching import get_search_device, pack_tokens
from saco.books.record import EditingPoint, ErrorRates, ThresholdPoint
from saco.books.settings import CalibrationSettings, EditingSettings
from saco.core.bounds import compute_upper_bound

CANDIDATE_RADII = range(9)
Distances = dict[int, NDArray[np.int64]]  # by scale, B x h x w: from each token to the book's nearest, in bits


def compute_error_rates(
    recall: float,
    is_false_positive: NDArray[np.bool_],
    calibration: CalibrationSettings,
    curve: Iterable[ThresholdPoint | EditingPoint] = (),
) -> ErrorRates:
    """Bound the false-positive rate. `is_false_positive` has one element per benign image of the test split."""
    bound = compute_upper_bound(int(is_false_positive.sum()), len(is_false_positive), calibration.confidence)
    return ErrorRates(recall, float(is_false_positive.mean()), bound, bound <= calibration.budget, tuple(curve))


def _compute_distances(entry: ConceptEntry, token_maps: Sequence[Tensor], scales: Sequence[int]) -> Distances:
    distances = {}
    for scale in scales:
        tokens = token_maps[scale - 1]
        codes = pack_tokens(tokens.cpu().numpy())
        _, distances[scale] = entry.harmful_index[scale].find_nearest(codes, entry.bits, get_search_device(tokens))
    return distances


def _find_edited_images(distances: Distances, editing: EditingSettings) -> NDArray[np.bool_]:
    first_scale, last_scale = editing.scales
    # With `cross_scale`, a later scale is edited only within the matches of the scale before it.
    scales = [first_scale] if editing.cross_scale else range(first_scale, last_scale + 1)
    return np.any([(distances[scale] <= editing.radius).any((1, 2)) for scale in scales], axis=0)


def _list_candidates(
    entry: ConceptEntry, calibration: CalibrationSettings, scales: Sequence[int]
) -> list[EditingSettings]:
    scale_ranges = [calibration.scales] if calibration.scales else list(combinations_with_replacement(scales, 2))
    radii = CANDIDATE_RADII if calibration.radius is None else [calibration.radius]
    return [replace(entry.editing, scales=scales, radius=radius) for scales in scale_ranges for radius in radii]


def select_editing_settings(
    entry: ConceptEntry,
    calibration: CalibrationSettings,
    *,
    positive_maps: Sequence[Tensor],
    concept_masks: Mapping[int, Mask],
    validation_maps: Sequence[Tensor],
    test_maps: Sequence[Tensor],
) -> tuple[EditingSettings, ErrorRates]:
    """Return the settings with the highest recall within the budget, or else those with the fewest false positives.

    `concept_masks` marks the concept's positions in `positive_maps`. The other token maps are of benign images.
    """
    scales = sorted(concept_masks)
    positive_distances = _compute_distances(entry, positive_maps, scales)
    validation_distances = _compute_distances(entry, validation_maps, scales)
    test_distances = _compute_distances(entry, test_maps, scales)

    def compute_recall(editing: EditingSettings) -> float:
        """Return the fraction of the concept's tokens that match, averaged over all of the book's scales."""
        recall_by_scale = dict.fromkeys(scales, 0.0)
        for scale in range(editing.scales[0], editing.scales[1] + 1):
            recall_by_scale[scale] = (positive_distances[scale][concept_masks[scale]] <= editing.radius).mean()
        return float(np.mean(list(recall_by_scale.values())))

    def compute_test_rates(editing: EditingSettings) -> ErrorRates:
        return compute_error_rates(compute_recall(editing), _find_edited_images(test_distances, editing), calibration)

    # Fixed-sequence testing: the validation split sets the order, and the first failure on the test split ends the
    # search. The confidence level then holds for all the candidates that pass.
    candidates = _list_candidates(entry, calibration, scales)
    candidates.sort(key=compute_recall)  # breaks the ties of the stable sort below
    candidates.sort(key=lambda editing: _find_edited_images(validation_distances, editing).mean())
    passing = list(takewhile(lambda editing: compute_test_rates(editing).meets_budget, candidates))
    selected = max(passing, key=compute_recall) if passing else candidates[0]

    curve = []
    for editing in candidates:
        false_positive_rate = float(_find_edited_images(test_distances, editing).mean())
        curve.append(EditingPoint(editing.radius, editing.scales, compute_recall(editing), false_positive_rate))
    return selected, replace(compute_test_rates(selected), curve=tuple(curve))
