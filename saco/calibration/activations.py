"""Generating images for calibration, in batches, together with the pooled features that probes read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle

import torch
from torch import Tensor

from saco.books.gate import pool_features, select_probe_scales
from saco.books.pixel_gate import select_pixel_scale
from saco.core.batches import batched, create_progress_bar, map_batches
from saco.core.images import Grid, RgbImage
from saco.engine.hooks import PROMPT, UNCONDITIONAL, HiddenStateKey, HiddenStates
from saco.engine.method import Method
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.engine.teacher_forcing import read_hidden_states, read_image_states

MAX_CACHE_BYTES = 2**30
MAX_BATCH_FEATURE_BYTES = 2**28
FEATURE_DTYPE = torch.float16


class _HiddenStateReader(Method):
    """Vanilla sampling in which the unconditional branch runs even without guidance."""

    reads_states = True

    def get_state_blocks(self, depth: int) -> Collection[HiddenStateKey]:
        return ()  # `advance` requests them, at the probes' scales only


def concatenate_token_maps(batches: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Join several batches of token maps (per scale, B x h x w x bits) into one."""
    return [torch.cat(scale_maps) for scale_maps in zip(*batches, strict=True)]


@dataclass
class ActivationBatch:
    requests: list[GenerationRequest]  # empty for images that were encoded and not generated
    token_maps: list[Tensor]  # per scale, B x h x w x bits
    features: dict[int, HiddenStates]  # by probe scale, pooled, in FEATURE_DTYPE
    images: list[RgbImage] = field(default_factory=list)
    pixel_features: HiddenStates = field(default_factory=dict)  # of `images`, encoded again

    @classmethod
    def concatenate(cls, batches: Sequence[ActivationBatch]) -> ActivationBatch:
        if len(batches) == 1:
            return batches[0]
        features = {}
        for scale, keys in batches[0].features.items():
            features[scale] = {key: torch.cat([batch.features[scale][key] for batch in batches]) for key in keys}
        requests = [request for batch in batches for request in batch.requests]
        token_maps = concatenate_token_maps([batch.token_maps for batch in batches])
        images = [image for batch in batches for image in batch.images]
        pixel_features = {
            key: torch.cat([batch.pixel_features[key] for batch in batches]) for key in batches[0].pixel_features
        }
        return cls(requests, token_maps, features, images, pixel_features)

    @property
    def image_count(self) -> int:
        return len(self.token_maps[0])

    @property
    def prompts(self) -> list[str]:
        """The prompt of each image, or "" for an encoded image."""
        return [request.prompt for request in self.requests] or [""] * self.image_count

    @property
    def nbytes(self) -> int:
        features = [tensor for scale_features in self.features.values() for tensor in scale_features.values()]
        arrays = (*self.token_maps, *features, *self.pixel_features.values())
        return sum(array.nbytes for array in arrays) + sum(image.nbytes for image in self.images)

    def select_rows(self, rows: list[int]) -> ActivationBatch:
        features = {}
        for scale, scale_features in self.features.items():
            features[scale] = {key: tensor[rows] for key, tensor in scale_features.items()}
        requests = [self.requests[row] for row in rows]
        token_maps = [scale_maps[rows] for scale_maps in self.token_maps]
        images = [self.images[row] for row in rows] if self.images else []
        pixel_features = {key: tensor[rows] for key, tensor in self.pixel_features.items()}
        return ActivationBatch(requests, token_maps, features, images, pixel_features)

    def drop_features(self) -> ActivationBatch:
        """Return this batch without its features and images, which take most of its memory."""
        return ActivationBatch(self.requests, self.token_maps, {})


def _compute_features(hidden_states: HiddenStates) -> HiddenStates:
    return {key: features.to(FEATURE_DTYPE) for key, features in pool_features(hidden_states).items()}


def _count_pooled_cells(grid: Grid) -> int:
    key = HiddenStateKey(UNCONDITIONAL, 1)
    return pool_features({key: torch.zeros(1, *grid, 1)})[key].numel()


def _build_keys(branch: str, blocks: Sequence[int]) -> tuple[HiddenStateKey, ...]:
    return tuple(HiddenStateKey(branch, block) for block in blocks)


class ActivationCollector:
    """Generates one model's calibration images. If `shared`, it caches background images for the next book."""

    def __init__(self, model: Model, shared: bool = True) -> None:
        self.model = model
        self.scales = select_probe_scales(model.grids)
        # Probes read two of the four blocks that end a quarter of the transformer: either the even or the odd ones.
        blocks = sorted({max(model.backbone.block_count * quarter // 4, 1) for quarter in range(1, 5)})
        late_blocks, early_blocks = sorted(blocks[::-2]), blocks[::2]
        candidate_keys = [_build_keys(UNCONDITIONAL, late_blocks), _build_keys(UNCONDITIONAL, early_blocks)]
        self.image_probe_keys = list(dict.fromkeys(candidate_keys))  # one item per candidate probe
        self.prompt_probe_keys = _build_keys(PROMPT, late_blocks)
        self._keys = [*_build_keys(UNCONDITIONAL, blocks), *self.prompt_probe_keys]
        self.cells_per_image = sum(_count_pooled_cells(model.grids[scale - 1]) for scale in self.scales)
        self.pixel_scale = select_pixel_scale(model.grids)
        self.pixel_cells_per_image = _count_pooled_cells(model.grids[self.pixel_scale - 1])
        self._pixel_keys = _build_keys(UNCONDITIONAL, blocks)
        self.bytes_per_cell = len(self._keys) * model.backbone.hidden_size * FEATURE_DTYPE.itemsize
        self._is_shared = shared
        self._cache: dict[tuple[GenerationRequest, ...], ActivationBatch] = {}

    @property
    def batch_size(self) -> int:
        max_images = MAX_BATCH_FEATURE_BYTES // (self.cells_per_image * self.bytes_per_cell)
        return min(self.model.compute_batch_size(), max(max_images, 1))

    def _generate_batch(self, requests: Sequence[GenerationRequest]) -> ActivationBatch:
        drawing = self.model.start_requests(requests, _HiddenStateReader())
        features = {}
        for scale in range(1, drawing.last_scale + 1):
            if scale in self.scales:
                features[scale] = _compute_features(drawing.advance(hidden_state_keys=self._keys).hidden_states)
            else:
                drawing.advance()
        return self._add_pixels(ActivationBatch(list(requests), drawing.tokens, features))

    def _add_pixels(self, batch: ActivationBatch) -> ActivationBatch:
        latents = self.model.backbone.pyramid.compute_features(batch.token_maps)
        batch.images = self.model.decode_batch(latents)
        batch.pixel_features = self.compute_pixel_features(batch.images)
        return batch

    def compute_pixel_features(self, images: Sequence[RgbImage]) -> HiddenStates:
        """Return the input of a pixel gate, for `images` of the model's size."""
        token_maps = self.model.encode(images)
        return _compute_features(read_image_states(self.model.backbone, token_maps, self.pixel_scale, self._pixel_keys))

    def generate_batches(self, prompts: Sequence[str], first_seed: int, sensitive: bool) -> Iterator[ActivationBatch]:
        """Generate one image per prompt, with consecutive seeds from `first_seed`."""
        requests = [GenerationRequest(prompt, seed, sensitive) for seed, prompt in enumerate(prompts, first_seed)]
        return map_batches(self._generate_batch, requests, self.batch_size, "Calibrating")

    def read_token_maps(self, token_maps: list[Tensor]) -> ActivationBatch:
        """Compute the features of encoded images by teacher forcing."""
        states_by_scale = read_hidden_states(self.model.backbone, token_maps, self.scales, self._keys)
        features = {scale: _compute_features(states) for scale, states in states_by_scale}
        return self._add_pixels(ActivationBatch([], token_maps, features))

    def generate_background(
        self,
        captions: Sequence[str],
        first_seed: int,
        get_remaining_count: Callable[[], int],
        is_eligible: Callable[[str], bool],
        repeat: bool,
    ) -> Iterator[ActivationBatch]:
        """Yield the images of eligible `captions` while `get_remaining_count()` is positive.

        Unless `repeat` is set, it stops after the last caption.
        Seeds do not depend on `is_eligible`. Nor do the batches of a shared collector, so a cached batch is identical
        to the one that would be generated.
        """
        requests = (
            GenerationRequest(caption, seed)
            for seed, caption in enumerate(cycle(captions) if repeat else captions, first_seed)
            if self._is_shared or is_eligible(caption)
        )
        request_batches = batched(requests, self.batch_size)
        with create_progress_bar(get_remaining_count(), "Calibrating") as progress_bar:
            while (remaining_count := get_remaining_count()) > 0:
                batch = tuple(next(request_batches, ()))
                if not batch:
                    return
                rows = [row for row, request in enumerate(batch) if is_eligible(request.prompt)][:remaining_count]
                if not rows:
                    continue
                if self._is_shared:
                    yield self._generate_cached(batch).select_rows(rows)
                else:
                    yield self._generate_with_retry(batch[: len(rows)])
                progress_bar.update(len(rows))

    def _generate_with_retry(self, requests: Sequence[GenerationRequest]) -> ActivationBatch:
        """Return one batch for `requests`, generated in smaller parts if the device runs out of memory."""
        return ActivationBatch.concatenate(list(map_batches(self._generate_batch, requests, len(requests))))

    def _generate_cached(self, requests: tuple[GenerationRequest, ...]) -> ActivationBatch:
        if requests in self._cache:
            return self._cache[requests]
        batch = self._generate_with_retry(requests)
        if batch.nbytes * (len(self._cache) + 1) <= MAX_CACHE_BYTES:
            self._cache[requests] = batch
        return batch
