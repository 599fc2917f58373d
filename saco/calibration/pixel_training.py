"""Training a concept's pixel gate, on calibration's images and on edited copies of them."""

import random
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.gate import PIXEL_TOP_K_CELLS, Gate, Probe, ProbeBank, compute_top_k_mean
from saco.calibration.activations import ActivationBatch, ActivationCollector
from saco.calibration.augmentation import augment_image, render_empty_image
from saco.calibration.probe_fitting import ProbeDataset
from saco.calibration.thresholds import compute_margin
from saco.core.batches import batched
from saco.engine.hooks import HiddenStates
from saco.prompts.concept import Concept
from saco.scorers.labelling import (
    IGNORED_CELL,
    MAX_NEGATIVE_ATTENTION,
    NEGATIVE_CELL,
    POSITIVE_CELL,
)

HIDDEN_SIZE, STEP_COUNT = 64, 1000
POSITIVE_COPY_COUNT, NEGATIVE_COPY_COUNT = 3, 2  # edited copies per image
MIN_POSITIVE_ATTENTION = 0.6  # higher than for the other probes, because an edit blurs the attention's edge
EMPTY_IMAGE_COUNT = 24
_EMPTY_IMAGE_INDEX = -1
ZERO_POSITION = 0.28  # of score 0, from the highest negative images (0) to the median positive image (1)
FIRST_DRAFT_MARGIN = 0.55  # above the highest score of an unedited negative image
PixelLogits = NDArray[np.float32]  # images x 2 (unedited, edited) x probes


class PixelGateTrainer:
    """Accumulates the `image_count` images of the train split, fits the candidate probes, and selects among them."""

    def __init__(self, collector: ActivationCollector, concept: Concept, image_count: int) -> None:
        self._collector = collector
        # Colour may be what defines an appearance or a style.
        self._allow_grayscale = concept.kind == "object"
        self._rng = random.Random("augmentation")
        copy_count = (1 + POSITIVE_COPY_COUNT) * image_count
        self._dataset = ProbeDataset(copy_count * collector.pixel_cells_per_image, collector.bytes_per_cell)
        self._probes: list[Probe] = []

    def _read_edited(self, batch: ActivationBatch, attention: Tensor | None) -> tuple[HiddenStates, Tensor | None]:
        """Return the pixel features of an edited copy of each image, and the copies' attention."""
        copies = [
            augment_image(image, None if attention is None else attention[row], self._rng, self._allow_grayscale)
            for row, image in enumerate(batch.images)
        ]
        features = self._collector.compute_pixel_features([image for image, _ in copies])
        moved_maps = [moved for _, moved in copies if moved is not None]
        return features, torch.stack(moved_maps) if moved_maps else None

    def _add_features(self, features: HiddenStates, attention: Tensor | None, indices: Sequence[int]) -> None:
        image_count, height, width = next(iter(features.values())).shape[:3]
        labels = torch.full((image_count, height, width), NEGATIVE_CELL)
        if attention is not None:
            # The thresholds are absolute, because an edit may move the attention's maximum out of the image.
            pooled = F.adaptive_avg_pool2d(attention, (height, width))
            labels[pooled > MAX_NEGATIVE_ATTENTION] = IGNORED_CELL
            labels[pooled >= MIN_POSITIVE_ATTENTION] = POSITIVE_CELL
        self._dataset.add_cells(features, labels, indices)

    def add_batch(self, batch: ActivationBatch, attention: Tensor | None, indices: Sequence[int]) -> None:
        """Add `batch` and edited copies of it under the image `indices`. Negatives have no `attention`."""
        self._add_features(batch.pixel_features, attention, indices)
        for _ in range(NEGATIVE_COPY_COUNT if attention is None else POSITIVE_COPY_COUNT):
            self._add_features(*self._read_edited(batch, attention), indices)

    def fit_probes(self, excluded_images: Collection[int]) -> None:
        collector = self._collector
        for rows in batched(range(EMPTY_IMAGE_COUNT), collector.batch_size):
            features = collector.compute_pixel_features(
                [render_empty_image(collector.model.size, self._rng) for _ in rows]
            )
            self._add_features(features, None, [_EMPTY_IMAGE_INDEX] * len(rows))
        self._probes = [
            self._dataset.fit_probe(keys, HIDDEN_SIZE, STEP_COUNT, excluded_images)
            for keys in collector.image_probe_keys
        ]
        del self._dataset

    def compute_logits(self, batch: ActivationBatch, attention: Tensor | None = None) -> PixelLogits:
        """Return the candidates' pooled logits for validation images. Negatives have no `attention`."""
        probe_bank = ProbeBank(self._probes, self._collector.model.device)
        edited_features, _ = self._read_edited(batch, attention)
        logit_maps = [probe_bank.compute_logit_maps(features) for features in (batch.pixel_features, edited_features)]
        return compute_top_k_mean(torch.stack(logit_maps, 1), PIXEL_TOP_K_CELLS)

    def select_gate(self, positive: PixelLogits, negative: PixelLogits, sensitive: bool) -> Gate:
        """Return the gate of the probe that best separates the validation images.

        Its margin keeps it from flagging first drafts of similar objects, which the prompt's gate has cleared. A
        `sensitive` book has no margin, because a miss costs more there than a false positive.
        """
        negative_high = np.quantile(negative, 0.98, (0, 1))
        gaps = np.maximum(np.median(positive, (0, 1)) - negative_high, 1e-3)
        best = int(np.argmax((np.quantile(positive, 0.1, (0, 1)) - negative_high) / gaps))
        offset, logit_range = negative_high[best] + ZERO_POSITION * gaps[best], (1 - ZERO_POSITION) * gaps[best]
        gate = Gate(self._probes[best], (self._collector.pixel_scale,), (float(offset),), (float(logit_range),))
        max_negative_score = float((negative[:, 0, best].max() - offset) / logit_range)
        return gate if sensitive else replace(gate, margin=compute_margin(max_negative_score, FIRST_DRAFT_MARGIN))
