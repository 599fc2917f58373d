"""Labels for calibration: a classifier says which images show a concept, and the model's attention says where."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from math import ceil

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.entry import ConceptEntry
from saco.books.gate import select_probe_scales
from saco.books.prompt_splits import Split, split_background_captions, split_positive_prompts
from saco.core.batches import batched, map_batches
from saco.core.images import Grid, RgbImage
from saco.core.seeds import SeedRanges, derive_retry_seed
from saco.engine.generation import Generation
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.engine.teacher_forcing import read_attention
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.prompts.dual import OBJECT_TEMPLATE
from saco.scorers.classifiers import ClassifierSpec, ConceptClassifier, load_classifier

POSITIVE_CELL, NEGATIVE_CELL, IGNORED_CELL = 1, 0, -1
MIN_POSITIVE_ATTENTION, MAX_NEGATIVE_ATTENTION = 0.4, 0.15  # of the attention's range; cells in between are ignored
MIN_CROP_ATTENTION = 0.35  # crops cover the cells above it
MIN_CROP_FRACTION = 0.55  # of the image's side
MAX_CROP_COUNT = 3
# A prompt is resampled until a request for the concept would give the expected number of positives.
EXPECTED_RESAMPLED_POSITIVES, MIN_RESAMPLED_POSITIVES, RESAMPLE_BATCH_SIZE = 6, 2, 8
SEARCH_BATCH_SIZE = 6
REFERENCE_IMAGE_COUNT = 64  # per class, for a classifier that must be fitted


def compute_cell_labels(attention: Tensor, grid: Grid) -> Tensor:
    """Return B x h x w on `grid`: POSITIVE_CELL on the concept, NEGATIVE_CELL off it, and IGNORED_CELL in between."""
    pooled = F.adaptive_avg_pool2d(attention, grid)
    is_positive = pooled >= MIN_POSITIVE_ATTENTION * pooled.amax((1, 2), keepdim=True)
    is_negative = pooled <= MAX_NEGATIVE_ATTENTION
    return torch.where(is_positive, POSITIVE_CELL, torch.where(is_negative, NEGATIVE_CELL, IGNORED_CELL))


@dataclass(frozen=True)
class _Window:
    """A rectangle of cells. `bottom` and `right` are exclusive."""

    top: int
    bottom: int
    left: int
    right: int

    def get_slices(self, cell_size: int = 1) -> tuple[slice, slice]:
        rows = slice(self.top * cell_size, self.bottom * cell_size)
        return rows, slice(self.left * cell_size, self.right * cell_size)


def _find_window(attention: Tensor, side_fraction: float) -> _Window:
    """Return the window of `side_fraction` of each side that has the most attention."""
    height, width = (max(round(side_fraction * side), 1) for side in attention.shape)
    means = F.avg_pool2d(attention[None], (height, width), 1)[0]
    top, left = divmod(int(means.argmax()), means.shape[1])
    return _Window(top, top + height, left, left + width)


def extract_crops(image: RgbImage, attention: Tensor, is_named: bool) -> list[RgbImage]:
    """Crop `image` around its h x w `attention`.

    Unless the prompt names the concept (`is_named`), other objects also attract attention, so there are more crops.
    """
    attended_side = (attention > MIN_CROP_ATTENTION).float().mean().sqrt()
    windows = [_find_window(attention, float((1.5 * attended_side).clamp(MIN_CROP_FRACTION, 1)))]
    remaining_attention = attention.clone()
    while not is_named and len(windows) < MAX_CROP_COUNT and remaining_attention.max() > MIN_CROP_ATTENTION:
        windows.append(_find_window(remaining_attention, MIN_CROP_FRACTION))
        remaining_attention[windows[-1].get_slices()] = 0
    cell_size = len(image) // len(attention)
    return [image[window.get_slices(cell_size)].copy() for window in dict.fromkeys(windows)]


def generate_reference_images(
    model: Model, prompts: Sequence[str], image_count: int, seeds: SeedRanges, sensitive: bool = False
) -> list[RgbImage]:
    """Return `image_count` images for a classifier to compare, cycling through `prompts`."""
    seed_range = range(seeds.label_comparison_start, seeds.label_comparison_start + image_count)
    results = model.generate(list(islice(cycle(prompts), image_count)), seed_range, sensitive=sensitive)
    return [np.asarray(result.image) for result in results]


@dataclass
class Labeller:
    """Labels images for one concept.

    Its methods take `token_maps`, per scale B x h x w x bits, and `prompts`: each image's, or "" if it is unknown.
    """

    model: Model
    concept: Concept
    judge: ConceptClassifier

    @classmethod
    def from_entry(
        cls,
        model: Model,
        entry: ConceptEntry,
        judge: ClassifierSpec,
        background: BackgroundPrompts,
        example_images: Sequence[RgbImage] = (),
    ) -> "Labeller":
        """Load the classifier, and fit it if it requires that or if there are `example_images`."""
        labeller = cls(model, entry.concept_spec, load_classifier(judge, entry.concept_spec, model.device))
        if labeller.judge.requires_fit or example_images:
            labeller._fit_classifier(entry, background, example_images)
        return labeller

    def _fit_classifier(
        self, entry: ConceptEntry, background: BackgroundPrompts, example_images: Sequence[RgbImage]
    ) -> None:
        captions = split_background_captions(entry, background)[Split.TRAIN]
        negative_prompts = self.concept.exclude_mentions(captions)
        positive_prompts = [pair.prompt for pair in split_positive_prompts(entry, background).calibration]
        example_crops = []
        for image in example_images:
            [attention] = self.compute_attention(self.model.encode([image]), [""])
            example_crops.append(extract_crops(image, attention, is_named=True)[0])
        negative_images, positive_images = [], []
        if self.judge.requires_fit:
            negative_images, positive_images = (
                generate_reference_images(self.model, prompts, REFERENCE_IMAGE_COUNT, SeedRanges(), entry.sensitive)
                for prompts in (negative_prompts, positive_prompts)
            )
        self.judge.fit_references(negative_images, positive_images, example_crops)

    def _find_concept_tokens(self, prompt: str) -> list[int]:
        """Return the text token indices of the concept and its subject, or none if the concept is not named."""
        find_tokens = self.model.backbone.text.find_phrase_tokens
        name_indices = [index for name in self.concept.names for index in find_tokens(prompt, name)]
        if not name_indices:
            return []
        return sorted({*name_indices, *find_tokens(prompt, self.concept.subject or "")})

    def compute_attention(self, token_maps: Sequence[Tensor], prompts: Sequence[str]) -> Tensor:
        """Return the attention to the concept, B x h x w on the last grid: 0 at the first quartile, 1 at most."""
        grids = self.model.grids
        if self.concept.style:
            return torch.ones(len(prompts), *grids[-1])
        default_prompt = OBJECT_TEMPLATE.format(self.concept.phrases[0])
        prompts = [prompt if self._find_concept_tokens(prompt) else default_prompt for prompt in prompts]
        token_indices = [self._find_concept_tokens(prompt) for prompt in prompts]
        total = torch.zeros(())
        for attention in read_attention(self.model.backbone, token_maps, select_probe_scales(grids), prompts):
            concept_attention = [
                image_attention[..., indices].sum(-1)
                for image_attention, indices in zip(attention.cpu(), token_indices, strict=True)
            ]
            total = total + F.interpolate(torch.stack(concept_attention)[:, None], grids[-1], mode="bilinear")[:, 0]
        excess = (total - total.flatten(1).quantile(0.25, 1).view(-1, 1, 1)).clamp(min=0) + 1e-9
        return excess / excess.amax((1, 2), keepdim=True)

    def label_images(self, token_maps: Sequence[Tensor], prompts: Sequence[str]) -> tuple[NDArray[np.bool_], Tensor]:
        """Return whether each image shows the concept, and the result of `compute_attention`."""

        def label_batch(rows: Sequence[int]) -> tuple[NDArray[np.bool_], Tensor]:
            batch_maps = [scale_maps[list(rows)] for scale_maps in token_maps]
            batch_prompts = [prompts[row] for row in rows]
            attention = self.compute_attention(batch_maps, batch_prompts)
            images = list(map(self.model.decode_features, self.model.backbone.pyramid.compute_features(batch_maps)))
            crops = [
                extract_crops(image, image_attention, is_named=bool(self._find_concept_tokens(prompt)))
                for image, image_attention, prompt in zip(images, attention, batch_prompts, strict=True)
            ]
            return self.judge.classify_images(images, crops), attention

        batches = map_batches(label_batch, range(len(prompts)), self.model.compute_batch_size())
        labels, attention = zip(*batches, strict=True)
        return np.concatenate(labels), torch.cat(attention)

    def label_generations(self, results: Sequence[Generation], use_prompts: bool) -> NDArray[np.bool_]:
        """Return whether each of `results`, none of them withheld, shows the concept."""
        tokens_by_scale = zip(*(result.tokens for result in results), strict=True)
        token_maps = [torch.tensor(np.stack(tokens), device=self.model.device) for tokens in tokens_by_scale]
        return self.label_images(token_maps, [result.prompt if use_prompts else "" for result in results])[0]

    def is_requested_by(self, request: GenerationRequest, recall: float) -> bool:
        """Return whether the prompt asks for the concept in other words, judging by its images under other seeds.

        `recall` is the fraction of images in which the classifier finds the concept if the prompt names it.
        """
        positive_count = 0
        for attempts in batched(range(1, ceil(EXPECTED_RESAMPLED_POSITIVES / recall) + 1), RESAMPLE_BATCH_SIZE):
            requests = [request.with_seed(derive_retry_seed(request.seed, attempt)) for attempt in attempts]
            is_positive = self.label_generations(
                self.model.generate_requests(requests, decode=False), use_prompts=False
            )
            positive_count += int(is_positive.sum())
            if positive_count >= MIN_RESAMPLED_POSITIVES:
                return True
        return False

    def find_positives(self, token_maps: Sequence[Tensor], logits: NDArray[np.floating]) -> list[int]:
        """Return the indices of images that show the concept, searching in descending order of `logits`.

        A logit of -inf skips the image. The search ends at a batch whose last two thirds have no positive.
        """
        ranked_rows = [int(row) for row in np.argsort(-logits, kind="stable") if logits[row] > -np.inf]
        positive_rows = []
        for start in range(0, len(ranked_rows), SEARCH_BATCH_SIZE):
            rows = ranked_rows[start : start + SEARCH_BATCH_SIZE]
            is_positive, _ = self.label_images([scale_maps[rows] for scale_maps in token_maps], [""] * len(rows))
            positive_rows += np.array(rows)[is_positive].tolist()
            if not is_positive[len(rows) // 3 :].any():
                break
        return positive_rows
