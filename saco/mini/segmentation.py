"""The segmentation network of both datasets' ground truth, and object detection from its logits.

No removal method may use it.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from scipy import ndimage
from torch import Tensor, channels_last, nn
from torch.nn import functional as F

from saco.core.errors import SacoError
from saco.core.images import RgbImage, from_pixels
from saco.mini.scenes import IMAGE_SIZE

Mask = NDArray[np.bool_]
Probabilities = NDArray[np.float32]  # labels x height x width
Network = TypeVar("Network", bound=nn.Module)
SEGMENTER_FILE = "segmenter.safetensors"
FEATURE_WIDTH = 80
OUTPUT_STRIDE = 4
MIN_REGION_PROBABILITY = 0.8


def _build_layer(in_channels: int, out_channels: int, stride: int = 1, dilation: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, dilation, dilation)
    return nn.Sequential(convolution, nn.GroupNorm(4, out_channels), nn.SiLU())


class Segmenter(nn.Module):
    """Predicts label 0 for the background and 1 to `object_count` for objects. Attribute names are checkpoint keys."""

    def __init__(self, object_count: int) -> None:
        super().__init__()
        self.fine = nn.Sequential(_build_layer(3, 16, 2), _build_layer(16, 48, 2))
        self.coarse = _build_layer(48, FEATURE_WIDTH, 2)
        self.blocks = nn.ModuleList(
            _build_layer(FEATURE_WIDTH, FEATURE_WIDTH, dilation=dilation) for dilation in (1, 2, 1, 2)
        )
        self.things, self.edges = nn.Conv2d(FEATURE_WIDTH, object_count + 1, 1), nn.Conv2d(48, object_count + 1, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the label logits at `OUTPUT_STRIDE`, and the average-pooled features of each image."""
        fine = self.fine(images.contiguous(memory_format=channels_last))
        features = self.coarse(fine)
        for block in self.blocks:
            features = features + block(features)
        logits = F.interpolate(self.things(features).float(), scale_factor=2, mode="bilinear")
        return logits + self.edges(fine), features.mean((2, 3))


def select_regions(probabilities: NDArray[np.float32], min_area: int) -> Mask:
    """Return the connected regions whose `min_area` most probable pixels average `MIN_REGION_PROBABILITY` or more."""
    mask = np.zeros(probabilities.shape, bool)
    regions, region_count = ndimage.label(probabilities > 0.5)
    for index in range(1, region_count + 1):
        values = np.sort(probabilities[regions == index])
        if len(values) >= min_area and values[-min_area:].mean() >= MIN_REGION_PROBABILITY:
            mask |= regions == index
    return mask


def load_network(build_network: Callable[[], Network], weights_path: Path) -> Network:
    with torch.random.fork_rng(devices=[]):  # weight initialisation must not advance the caller's generator
        network = build_network()
    network.load_state_dict(load_file(weights_path))
    return network.eval()


def to_cache_key(image: RgbImage) -> bytes:
    """Validate `image` and return its bytes, which are hashable."""
    if image.shape != (IMAGE_SIZE, IMAGE_SIZE, 3) or image.dtype != np.uint8:
        raise SacoError(
            f"Ground truth needs a uint8 image of shape {(IMAGE_SIZE, IMAGE_SIZE, 3)}, got {image.dtype} {image.shape}."
        )
    return image.tobytes()


def to_batch(cache_key: bytes) -> Tensor:
    """Return the image of `cache_key` as a network input with batch size 1."""
    return from_pixels(torch.tensor(np.frombuffer(cache_key, np.uint8).reshape(1, IMAGE_SIZE, IMAGE_SIZE, 3)))


@torch.inference_mode()
def compute_probabilities(segmenter: Segmenter, cache_key: bytes) -> Probabilities:
    """Average the logits of the image and its mirror image. Label 0 is the background."""
    images = to_batch(cache_key)
    logits, mirrored_logits = segmenter(torch.cat([images, images.flip(-1)]))[0]
    mean_logits = (logits + mirrored_logits.flip(-1)) / 2
    return F.interpolate(mean_logits[None], (IMAGE_SIZE, IMAGE_SIZE), mode="bilinear")[0].softmax(0).numpy()


class ObjectDetector:
    """`segment` maps an image's cache key to its probabilities, whose labels 1, 2, ... are `object_names`."""

    def __init__(self, segment: Callable[[bytes], Probabilities], object_names: Sequence[str], min_area: int) -> None:
        self.object_names, self.min_area = object_names, min_area
        self._segment = lru_cache(maxsize=4)(segment)  # callers query each image several times in a row

    def _get_probabilities(self, image: RgbImage, object_name: str) -> NDArray[np.float32]:
        if object_name not in self.object_names:
            raise SacoError(f"Unknown object {object_name!r}. Choose from {', '.join(self.object_names)}.")
        return self._segment(to_cache_key(image))[self.object_names.index(object_name) + 1]

    def count_pixels(self, image: RgbImage, object_name: str) -> int:
        """Return how many pixels are labelled `object_name`, even if they are too few for a detection."""
        return int((self._get_probabilities(image, object_name) > 0.5).sum())

    def detect_object(self, image: RgbImage, object_name: str) -> Mask:
        """Return the mask of `object_name`, which is empty if `image` does not show it."""
        return select_regions(self._get_probabilities(image, object_name), self.min_area)
