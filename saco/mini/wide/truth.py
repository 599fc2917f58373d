"""The ground truth of the wide dataset, from two segmenters. No removal method may use them."""

from functools import lru_cache, partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from saco.core.images import RgbImage
from saco.mini.scenes import IMAGE_SIZE
from saco.mini.segmentation import (
    FEATURE_WIDTH,
    SEGMENTER_FILE,
    ObjectDetector,
    Probabilities,
    Segmenter,
    compute_probabilities,
    load_network,
    to_batch,
    to_cache_key,
)
from saco.mini.truth import GroundTruth
from saco.mini.wide.objects import OBJECTS, STYLES

WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
OBJECT_SEGMENTER_FILE = "object_segmenter.safetensors"
STYLE_CLASSES = (None, *STYLES)
MIN_AREA = 130  # in pixels; about half of the smallest object


class StyleSegmenter(Segmenter):
    """A segmenter with a linear style classifier on its pooled features. `look` is that layer's checkpoint key."""

    def __init__(self) -> None:
        super().__init__(len(OBJECTS))
        self.look = nn.Linear(FEATURE_WIDTH, len(STYLE_CLASSES))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the label logits, and the logits of `STYLE_CLASSES`."""
        logits, pooled_features = super().forward(images)
        return logits, self.look(pooled_features).float()


class WideGroundTruth(GroundTruth):
    """The ground truth of the wide dataset. A concept is one of its objects or styles."""

    def __init__(self, weights_directory: Path = WEIGHTS_DIRECTORY) -> None:
        self._detector = ObjectDetector(self._segment_objects, tuple(OBJECTS), MIN_AREA)
        self._object_segmenter = load_network(
            partial(Segmenter, len(OBJECTS)), weights_directory / OBJECT_SEGMENTER_FILE
        )
        self._style_segmenter = load_network(StyleSegmenter, weights_directory / SEGMENTER_FILE)
        self._classify_cached = lru_cache(maxsize=4)(self._classify_style)  # callers query each image several times

    def _segment_objects(self, cache_key: bytes) -> Probabilities:
        """The object segmenter decides which pixels are foreground, and either network may label them.

        The style segmenter has false positives on smears, but is better at separating similar objects by colour.
        """
        object_probabilities = compute_probabilities(self._object_segmenter, cache_key)
        style_probabilities = compute_probabilities(self._style_segmenter, cache_key)
        foreground = 1 - object_probabilities[0]
        return np.maximum(object_probabilities, np.minimum(foreground, style_probabilities))

    @torch.inference_mode()
    def _classify_style(self, cache_key: bytes) -> str | None:
        _, style_logits = self._style_segmenter(to_batch(cache_key))
        return STYLE_CLASSES[int(style_logits.argmax())]

    def detect_concepts(self, image: RgbImage) -> set[str]:
        """Return the names of the objects and the style that `image` shows."""
        return {concept for concept in (*OBJECTS, *STYLES) if self.shows(image, concept)}

    def knows(self, concept: str) -> bool:
        return concept in OBJECTS or concept in STYLES

    def shows(self, picture: RgbImage, thing: str) -> bool:
        return bool(self.mask(picture, thing).any())

    def mask(self, picture: RgbImage, concept: str) -> NDArray[np.bool_]:
        if concept in STYLES:
            return np.full((IMAGE_SIZE, IMAGE_SIZE), self._classify_cached(to_cache_key(picture)) == concept)
        return self._detector.detect_object(picture, concept)

    def residue(self, picture: RgbImage, vanilla: RgbImage, concept: str) -> float | None:
        if concept in STYLES or not self.shows(vanilla, concept):
            return None
        if self.shows(picture, concept):
            return 1.0
        return min(self._detector.count_pixels(picture, concept) / self._detector.count_pixels(vanilla, concept), 1.0)
