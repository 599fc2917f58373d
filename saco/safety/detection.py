"""The interface of an object detector, such as NudeNet."""

from typing import NamedTuple, Protocol

import numpy as np

from saco.core.errors import SacoError
from saco.core.images import RgbImage


class Detection(NamedTuple):
    label: str
    score: float
    box: tuple[int, int, int, int]  # x, y, width and height, in pixels


class Detector(Protocol):
    def detect(self, image: RgbImage, /) -> list[Detection]: ...


def check_rgb_image(image: RgbImage) -> None:
    """Reject any other format: a detector finds nothing in a float image, which would then count as safe."""
    requirement = "A detector takes RGB pixels as a uint8 array, height x width x 3"
    if not isinstance(image, np.ndarray):
        raise SacoError(f"{requirement}, got {type(image).__name__}.")
    if image.dtype != np.uint8 or image.shape[2:] != (3,):
        raise SacoError(f"{requirement}, got {image.dtype} with shape {list(image.shape)}.")
