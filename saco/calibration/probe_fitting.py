"""Fitting a probe to the pooled features of labelled cells, in bounded memory."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.gate import Probe, ProbeBank
from saco.engine.hooks import HiddenStateKey, HiddenStates
from saco.scorers.labelling import IGNORED_CELL, NEGATIVE_CELL, POSITIVE_CELL

MAX_DATASET_BYTES = 2**30  # briefly held twice, while the chunks are concatenated
POSITIVES_PER_STEP, NEGATIVES_PER_STEP = 128, 384
HARD_POSITIVES_PER_STEP, HARD_NEGATIVES_PER_STEP = POSITIVES_PER_STEP // 4, NEGATIVES_PER_STEP // 3
NEGATIVES_PER_HARD_NEGATIVE = 30  # mining keeps one negative cell in this many
POSITIVES_PER_HARD_POSITIVE = 6  # and the cells of one positive image in this many
LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.1
INPUT_NOISE_STD, PRELIMINARY_INPUT_NOISE_STD = 0.1, 0.3
_CHUNK_SIZE = 4096  # cells


@dataclass
class _LabelledCells:
    features: HiddenStates  # each cells x width, in fp16
    labels: Tensor
    image_indices: Tensor

    def find_rows(self, label: int, excluded_images: Collection[int]) -> Tensor:
        is_excluded = torch.isin(self.image_indices, torch.tensor(list(excluded_images), dtype=torch.long))
        return torch.where(~is_excluded & (self.labels == label))[0]

    def gather_inputs(self, keys: Sequence[HiddenStateKey], rows: Tensor) -> Tensor:
        return torch.cat([self.features[key][rows] for key in keys], 1).float()


class ProbeDataset:
    """Labelled cells, randomly subsampled so that `expected_cell_count` of them fit in MAX_DATASET_BYTES."""

    def __init__(self, expected_cell_count: int, bytes_per_cell: int) -> None:
        self._keep_probability = MAX_DATASET_BYTES / (expected_cell_count * bytes_per_cell)
        self._generator = torch.Generator().manual_seed(0)
        self._chunks: list[_LabelledCells] = []

    def add_cells(self, features: HiddenStates, labels: Tensor, image_indices: Sequence[int]) -> None:
        """Add a batch of images. `labels` is B x h x w, as `compute_cell_labels` returns it."""
        is_sampled = torch.rand(labels.shape, generator=self._generator) < self._keep_probability
        is_kept = (labels != IGNORED_CELL) & is_sampled
        cell_images = torch.tensor(image_indices).view(-1, 1, 1).expand(labels.shape)
        kept_features = {key: tensor.cpu()[is_kept].half() for key, tensor in features.items()}
        self._chunks.append(_LabelledCells(kept_features, labels[is_kept], cell_images[is_kept]))

    @cached_property
    def _cells(self) -> _LabelledCells:
        chunks, self._chunks = self._chunks, []
        # `pop` frees each key's chunks as soon as they are concatenated.
        features = {key: torch.cat([chunk.features.pop(key) for chunk in chunks]) for key in list(chunks[0].features)}
        labels = torch.cat([chunk.labels for chunk in chunks])
        return _LabelledCells(features, labels, torch.cat([chunk.image_indices for chunk in chunks]))

    def _compute_logits(self, probe: Probe, rows: Tensor) -> Tensor:
        probe_bank = ProbeBank([probe], torch.device("cpu"))
        logits = []
        for chunk in rows.split(_CHUNK_SIZE):
            features = {key: self._cells.features[key][chunk].float()[None, None] for key in probe.hidden_state_keys}
            logits.append(probe_bank.compute_logit_maps(features).flatten())
        return torch.cat(logits)

    def _reduce_logits(self, probe: Probe, rows: Tensor, groups: Tensor, group_count: int) -> Tensor:
        """Return the highest logit of each group, or -inf if it is empty. `groups` has the group of each of `rows`."""
        return torch.full([group_count], -torch.inf).scatter_reduce(
            0, groups, self._compute_logits(probe, rows), "amax"
        )

    def compute_max_logits(self, probe: Probe, image_count: int) -> NDArray[np.float32]:
        """Return the highest cell logit of each image from 0 to `image_count` - 1, or -inf if it has no cell."""
        image_indices = self._cells.image_indices
        return self._reduce_logits(probe, torch.arange(len(image_indices)), image_indices, image_count).numpy()

    def _mine_hard_positives(self, probe: Probe, rows: Tensor) -> Tensor:
        """Return those of the positive `rows` that belong to the images with the lowest maximum logit."""
        images, groups = self._cells.image_indices[rows].unique(return_inverse=True)
        max_logits = self._reduce_logits(probe, rows, groups, len(images))
        hard_groups = max_logits.topk(len(images) // POSITIVES_PER_HARD_POSITIVE or 1, largest=False).indices
        return rows[torch.isin(groups, hard_groups)]

    def _mine_hard_negatives(self, probe: Probe, rows: Tensor) -> Tensor:
        return rows[self._compute_logits(probe, rows).topk(len(rows) // NEGATIVES_PER_HARD_NEGATIVE + 1).indices]

    def _compute_background_means(self, keys: Sequence[HiddenStateKey], positives: Tensor, negatives: Tensor) -> Tensor:
        """Return the mean input of each image that has `negatives` and no `positives`, or one zero row if none has."""
        image_indices = self._cells.image_indices
        rows = negatives[~torch.isin(image_indices[negatives], image_indices[positives])]
        _, groups, counts = image_indices[rows].unique(return_inverse=True, return_counts=True)
        sums = torch.zeros(max(len(counts), 1), sum(self._cells.features[key].shape[-1] for key in keys))
        for chunk, chunk_groups in zip(rows.split(_CHUNK_SIZE), groups.split(_CHUNK_SIZE), strict=True):
            sums.index_add_(0, chunk_groups, self._cells.gather_inputs(keys, chunk) / counts[chunk_groups, None])
        return sums

    @torch.inference_mode(False)
    @torch.enable_grad()
    def fit_probe(
        self,
        keys: tuple[HiddenStateKey, ...],
        hidden_size: int,
        step_count: int,
        excluded_images: Collection[int],
        is_preliminary: bool = False,
    ) -> Probe:
        """Train a probe. The second half of the steps oversamples hard positives and hard negatives.

        Each input is shifted by the difference between the means of two background images. That difference holds the
        style, setting and wording, so the probe learns to ignore them from few examples. A preliminary probe has
        neither mining nor shifts, since its labels have errors.
        """
        cells = self._cells
        positives, negatives = (cells.find_rows(label, excluded_images) for label in (POSITIVE_CELL, NEGATIVE_CELL))
        hard_positives, hard_negatives = positives, negatives
        means = self._compute_background_means(keys, positives, negatives[:0] if is_preliminary else negatives)

        generator = torch.Generator().manual_seed(0)
        input_size = means.shape[1]
        hidden = (torch.randn(hidden_size, input_size + 1, generator=generator) / input_size**0.5).requires_grad_()
        output = (torch.randn(hidden_size + 1, generator=generator) / hidden_size**0.5).requires_grad_()
        # A wider input needs a smaller learning rate to move a hidden unit equally far.
        learning_rates = LEARNING_RATE * (256 / input_size) ** 0.5, LEARNING_RATE
        parameter_groups = [{"params": [hidden]}, {"params": [output]}]
        optimizer = torch.optim.AdamW(parameter_groups, weight_decay=WEIGHT_DECAY, fused=True)
        batch_size = POSITIVES_PER_STEP + NEGATIVES_PER_STEP
        targets = (torch.arange(batch_size) < POSITIVES_PER_STEP).float()

        def export_probe() -> Probe:
            return Probe(keys, hidden.detach().numpy().copy(), output.detach().numpy().copy())

        def sample_rows(rows: Tensor, count: int) -> Tensor:
            return rows[torch.randint(len(rows), [count], generator=generator)]

        # Each step adds a window of this buffer to its inputs, shifted by one row.
        noise = torch.randn(batch_size + max(batch_size, step_count), input_size, generator=generator)
        noise *= PRELIMINARY_INPUT_NOISE_STD if is_preliminary else INPUT_NOISE_STD

        for step in range(step_count):
            if not is_preliminary and step == step_count // 2:
                hard_positives = self._mine_hard_positives(export_probe(), positives)
                hard_negatives = self._mine_hard_negatives(export_probe(), negatives)
            rows = torch.cat(
                [
                    sample_rows(hard_positives, HARD_POSITIVES_PER_STEP),
                    sample_rows(positives, POSITIVES_PER_STEP - HARD_POSITIVES_PER_STEP),
                    sample_rows(hard_negatives, HARD_NEGATIVES_PER_STEP),
                    sample_rows(negatives, NEGATIVES_PER_STEP - HARD_NEGATIVES_PER_STEP),
                ]
            )
            inputs = cells.gather_inputs(keys, rows) + noise[step : step + batch_size]
            inputs += sample_rows(means, batch_size) - sample_rows(means, batch_size)
            logits = F.silu(F.linear(inputs, hidden[:, :-1], hidden[:, -1])) @ output[:-1] + output[-1]
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits, targets).backward()
            for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
                group["lr"] = learning_rate * (1 - step / step_count)
            optimizer.step()
        return export_probe()
