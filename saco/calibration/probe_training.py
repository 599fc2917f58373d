"""Training a gate: candidate probes are fitted on the train split, and the validation split selects among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saco.books.gate import (
    EARLY_SCALE_MARGIN,
    PIXEL_TOP_K_CELLS,
    Gate,
    GateEvaluator,
    Probe,
    ProbeBank,
    compute_top_k_mean,
)
from saco.calibration.activations import ActivationBatch, ActivationCollector, concatenate_token_maps
from saco.calibration.pixel_training import PixelGateTrainer
from saco.calibration.probe_fitting import ProbeDataset
from saco.calibration.thresholds import compute_margin
from saco.scorers.labelling import NEGATIVE_CELL, Labeller, compute_cell_labels

IMAGE_PROBE_HIDDEN_SIZES, PROMPT_PROBE_HIDDEN_SIZE = (16, 64), 32
STEP_COUNT = 320
SHORT_STEP_COUNT = 160  # too few to memorize wrong labels or a small set of example images
MAX_CLEANING_ROUNDS = 3
# Between these normalized scores, the classifier decides whether a background image shows the concept. The
# preliminary probes of label cleaning score hard negatives higher.
AMBIGUOUS_RANGE, PRELIMINARY_AMBIGUOUS_RANGE = (0.55, 0.75), (0.72, 0.88)
LARGE_PROBE_PENALTY = 1.5  # in validation errors: a larger probe is slower, so it must make at least 2 fewer
# The position of score 0, from the highest negative images (0) to the median positive image (1). The prompt's branch
# separates them better, so its gate can be more sensitive.
IMAGE_GATE_ZERO_POSITION, PROMPT_GATE_ZERO_POSITION = 0.4, 0.28
IMAGE_GATE_MARGIN = 0.9  # above the highest score that the image's gate gives a negative image
PooledLogits = NDArray[np.float32]  # images x probes x scales
Scores = NDArray[np.float64]  # one per image


def compute_pooled_logits(probe_bank: ProbeBank, batch: ActivationBatch) -> PooledLogits:
    by_scale = [compute_top_k_mean(probe_bank.compute_logit_maps(features)) for features in batch.features.values()]
    return np.stack(by_scale, -1)


def normalize_score(
    logits: NDArray[np.floating], negative_logits: NDArray[np.floating], positive_logits: NDArray[np.floating]
) -> NDArray[np.floating]:
    """Rescale `logits` so that the median negative image is 0 and the median positive image is 1."""
    negative_median = np.median(negative_logits[np.isfinite(negative_logits)])
    positive_median = np.median(positive_logits[np.isfinite(positive_logits)])
    return (logits - negative_median) / max(positive_median - negative_median, 1e-3)


def find_background_positives(
    labeller: Labeller,
    token_maps: Sequence[Tensor],
    logits: NDArray[np.floating],
    positive_logits: NDArray[np.floating],
    ambiguous_range: tuple[float, float] = AMBIGUOUS_RANGE,
) -> set[int]:
    """Return the indices of the background images that show the concept, for example through a synonym.

    A classifier with noisy labels decides only the images in `ambiguous_range`. Those above it count as positive.
    """
    if not labeller.judge.has_noisy_labels:
        return set(labeller.find_positives(token_maps, logits))
    low, high = ambiguous_range
    scores = normalize_score(logits, logits, positive_logits)
    ambiguous_logits = np.where((scores > low) & (scores <= high), logits, -np.inf)
    return {*np.flatnonzero(scores > high).tolist(), *labeller.find_positives(token_maps, ambiguous_logits)}


class ProbeTrainer:
    """Accumulates the `image_count` images of the train split, cleans their labels, and fits the candidate probes.

    `has_prompt_probe` requires that every image was generated from a prompt.
    """

    def __init__(
        self, collector: ActivationCollector, labeller: Labeller, image_count: int, has_prompt_probe: bool
    ) -> None:
        self.has_prompt_probe = has_prompt_probe
        self._collector, self._labeller = collector, labeller
        self._dataset = ProbeDataset(image_count * collector.cells_per_image, collector.bytes_per_cell)
        self.pixel_trainer = PixelGateTrainer(collector, labeller.concept, image_count)
        self._image_count = 0
        self._positive_indices: list[int] = []
        self._unconfirmed_indices: list[int] = []  # prompted images in which the classifier did not find the concept
        self._negative_indices: list[int] = []
        self._negative_batches: list[ActivationBatch] = []
        self._excluded_indices: set[int] = set()

    @property
    def negative_prompts(self) -> list[str]:
        return [prompt for batch in self._negative_batches for prompt in batch.prompts]

    def _add_batch(self, batch: ActivationBatch, attention: Tensor | None) -> range:
        """Add the cells of `batch`, all negative if there is no `attention`. Return the indices of its images."""
        indices = range(self._image_count, self._image_count + batch.image_count)
        for features in batch.features.values():
            shape = next(iter(features.values())).shape[:3]
            if attention is None:
                labels = torch.full(shape, NEGATIVE_CELL)
            else:
                labels = compute_cell_labels(attention, (shape[1], shape[2]))
            self._dataset.add_cells(features, labels, indices)
        self.pixel_trainer.add_batch(batch, attention, indices)
        self._image_count += batch.image_count
        return indices

    def add_positives(self, batch: ActivationBatch, attention: Tensor, is_confirmed: NDArray[np.bool_]) -> None:
        """Add images that should show the concept. `is_confirmed` is the classifier's label of each."""
        indices = np.array(self._add_batch(batch, attention))
        self._positive_indices += indices[is_confirmed].tolist()
        self._unconfirmed_indices += indices[~is_confirmed].tolist()

    def add_negatives(self, batch: ActivationBatch) -> None:
        self._negative_indices += self._add_batch(batch, None)
        self._negative_batches.append(batch.drop_features())

    def clean_labels(self) -> set[int]:
        """Correct the labels with preliminary probes. Return the indices, among the negatives, of mislabelled images.

        Training excludes those. It also excludes the unconfirmed images, except the ones that a classifier with noisy
        labels appears to have missed.
        """
        positives, unconfirmed, negatives = (
            np.array(indices, np.int64)
            for indices in (self._positive_indices, self._unconfirmed_indices, self._negative_indices)
        )
        negative_maps = concatenate_token_maps([batch.token_maps for batch in self._negative_batches])
        keys = self._collector.prompt_probe_keys if self.has_prompt_probe else self._collector.image_probe_keys[0]
        has_noisy_labels = self._labeller.judge.has_noisy_labels
        mislabelled: set[int] = set()
        self._excluded_indices = set(self._unconfirmed_indices)
        for _ in range(MAX_CLEANING_ROUNDS):
            probe = self._dataset.fit_probe(
                keys, PROMPT_PROBE_HIDDEN_SIZE, SHORT_STEP_COUNT, self._excluded_indices, is_preliminary=True
            )
            logits = self._dataset.compute_max_logits(probe, self._image_count)
            if not has_noisy_labels:
                logits[negatives[list(mislabelled)]] = -np.inf  # these labels are final, so they are not checked again
            next_mislabelled = find_background_positives(
                self._labeller, negative_maps, logits[negatives], logits[positives], PRELIMINARY_AMBIGUOUS_RANGE
            )
            if has_noisy_labels:
                scores = normalize_score(logits[unconfirmed], logits[negatives], logits[positives])
                is_missed_positive = scores > AMBIGUOUS_RANGE[0]
                rejected = unconfirmed[~is_missed_positive]
            else:
                next_mislabelled |= mislabelled
                rejected = unconfirmed
            excluded_indices = {*rejected.tolist(), *negatives[list(next_mislabelled)].tolist()}
            # A probe cannot be trained without a negative image.
            if excluded_indices == self._excluded_indices or len(next_mislabelled) == len(negatives):
                break
            self._excluded_indices, mislabelled = excluded_indices, next_mislabelled
        return mislabelled

    def fit_probes(self) -> list[Probe]:
        """Return the candidate probes of the unconditional branch, followed by the prompt's probe if there is one.

        It also fits those of `pixel_trainer`.
        """
        self.pixel_trainer.fit_probes(self._excluded_indices)
        step_count = STEP_COUNT if self.has_prompt_probe else SHORT_STEP_COUNT
        probes = [
            self._dataset.fit_probe(keys, size, step_count, self._excluded_indices)
            for size in IMAGE_PROBE_HIDDEN_SIZES
            for keys in self._collector.image_probe_keys
        ]
        if self.has_prompt_probe:
            excluded_indices = self._excluded_indices
            if self._labeller.judge.has_noisy_labels:
                # The images that it misses are the hard positives, such as objects in a strong style.
                excluded_indices = excluded_indices.difference(self._unconfirmed_indices)
            keys = self._collector.prompt_probe_keys
            probes.append(self._dataset.fit_probe(keys, PROMPT_PROBE_HIDDEN_SIZE, step_count, excluded_indices))
        return probes


def _build_gate(
    probe: Probe, scales: Sequence[int], positive: PooledLogits, negative: PooledLogits, zero_position: float
) -> Gate:
    """Normalize `probe` on logits of images x `scales`. Drop early scales that do not separate the classes."""
    negative_high = np.quantile(negative, 0.98, 0)
    positive_low = np.quantile(positive, 0.25, 0)
    gaps = np.maximum(np.median(positive, 0) - negative_high, 1e-3)
    offsets = negative_high + zero_position * gaps
    ranges = negative_high + gaps - offsets
    last_index = len(scales) - 1
    kept = [index for index in range(last_index) if positive_low[index] > offsets[index]] + [last_index]
    kept_scales = tuple(scales[index] for index in kept)
    return Gate(probe, kept_scales, tuple(offsets[kept].tolist()), tuple(ranges[kept].tolist()))


def compute_image_scores(gate: Gate, scales: Sequence[int], logits: PooledLogits) -> Scores:
    """Return each image's highest score under `gate.probe` alone. `logits` is images x `scales`."""
    columns = [scales.index(scale) for scale in gate.scales]
    margins = np.where(np.less(gate.scales, scales[-1]), EARLY_SCALE_MARGIN, 0)
    return ((logits[:, columns] - gate.logit_offsets) / gate.logit_ranges - margins).max(1)


def compute_draft_scores(gate: Gate, scales: Sequence[int], logits: PooledLogits) -> Scores:
    """Return the scores of first drafts. The first probe of `logits` is the gate's, and the last its prompt gate's."""
    scores = compute_image_scores(gate, scales, logits[:, 0]) - gate.margin
    if gate.prompt_gate is None:
        return scores
    return np.maximum(scores, compute_image_scores(gate.prompt_gate, scales, logits[:, -1]))


def compute_first_draft_scores(gate: Gate, collector: ActivationCollector, batch: ActivationBatch) -> Scores:
    """Return, for each image of `batch`, the score that Rewind compares with the threshold."""
    device = collector.model.device
    probe_bank = ProbeBank([component.probe for component in gate.components], device)
    scores = compute_draft_scores(gate, collector.scales, compute_pooled_logits(probe_bank, batch))
    if gate.pixel_gate is None:
        return scores
    evaluator = GateEvaluator([gate.pixel_gate], device, PIXEL_TOP_K_CELLS)
    pixel_scores, _ = evaluator.compute_scores(collector.pixel_scale, batch.pixel_features)
    return np.maximum(scores, pixel_scores[:, 0] - gate.pixel_gate.margin)


@dataclass(frozen=True)
class _Candidate:
    probe_index: int
    gate: Gate
    cost: float  # validation errors, plus the penalty for size
    overlap: float  # of the negative and positive scores; below 0 if they are separated
    max_negative_score: float


def select_gate(
    probes: Sequence[Probe],
    has_prompt_probe: bool,
    scales: Sequence[int],
    positive: PooledLogits,
    negative: PooledLogits,
) -> tuple[Gate, Scores]:
    """Return the gate with the fewest errors, and then the least overlap, with its scores for the positive images."""
    candidates = []
    for index, probe in enumerate(probes[:-1] if has_prompt_probe else probes):
        gate = _build_gate(probe, scales, positive[:, index], negative[:, index], IMAGE_GATE_ZERO_POSITION)
        positive_scores = compute_image_scores(gate, scales, positive[:, index])
        negative_scores = compute_image_scores(gate, scales, negative[:, index])
        cost = float((positive_scores <= 0).sum() + (negative_scores > 0).sum())
        if probe.hidden_size > min(IMAGE_PROBE_HIDDEN_SIZES):
            cost += LARGE_PROBE_PENALTY
        overlap = float(np.quantile(negative_scores, 0.98) - np.quantile(positive_scores, 0.05))
        candidates.append(_Candidate(index, gate, cost, overlap, float(negative_scores.max())))
    best = min(candidates, key=attrgetter("cost", "overlap"))
    gate = best.gate
    if has_prompt_probe:
        prompt_gate = _build_gate(probes[-1], scales, positive[:, -1], negative[:, -1], PROMPT_GATE_ZERO_POSITION)
        gate = replace(gate, prompt_gate=prompt_gate, margin=compute_margin(best.max_negative_score, IMAGE_GATE_MARGIN))
    return gate, compute_draft_scores(gate, scales, positive[:, [best.probe_index, -1]])
