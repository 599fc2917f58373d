"""The interface of ground truth, and its implementation for the mini dataset."""

from abc import ABC, abstractmethod
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from saco.core.images import RgbImage
from saco.mini.rust import rust_pixels
from saco.mini.scenes import IMAGE_SIZE, PLACES, Scene
from saco.mini.segmentation import SEGMENTER_FILE, ObjectDetector, Segmenter, compute_probabilities, load_network
from saco.mini.sprites import OBJECT_NAMES

RUST = "rusty"
WEIGHTS_DIRECTORY = Path(__file__).with_name("weights")
MIN_AREA = 100  # in pixels
MIN_OBJECT_CONTRAST = 50  # RGB distance from the backdrop, below which a pixel is no evidence of an object
MIN_RESIDUE_OPACITY = 0.25
MIN_SQUARED_COSINE = 0.64  # between two colour deviations from the backdrop that count as parallel
MIN_RUST_PIXELS = 100
MAX_HORIZON_SHIFT = 16  # in rows


@cache
def _load_detector(weights_directory: Path) -> ObjectDetector:
    segmenter = load_network(partial(Segmenter, len(OBJECT_NAMES)), weights_directory / SEGMENTER_FILE)
    return ObjectDetector(partial(compute_probabilities, segmenter), OBJECT_NAMES, MIN_AREA)


@cache
def _build_backdrop_rows() -> NDArray[np.float32]:
    """Return the row colours of each backdrop at each vertical shift: place x shift x row x RGB."""
    shifts = np.arange(-MAX_HORIZON_SHIFT, MAX_HORIZON_SHIFT + 1)
    rows = np.clip(np.arange(IMAGE_SIZE) - shifts[:, None], 0, IMAGE_SIZE - 1)
    return np.stack([Scene(place, ()).render_image()[rows, 0] for place in PLACES]).astype(np.float32)


def _match_backdrop(image: RgbImage) -> tuple[str, NDArray[np.float32]]:
    """Return the place whose backdrop best matches `image`, and that backdrop's pixels."""
    candidates = _build_backdrop_rows()
    errors = abs(candidates[..., None, :] - image[:, ::13]) @ np.ones(3, np.float32)
    # Clipping the errors limits the influence of objects.
    scores = np.minimum(errors, 60).mean((2, 3))
    place_index, shift_index = np.unravel_index(scores.argmin(), scores.shape)
    return list(PLACES)[place_index], candidates[place_index, shift_index, :, None].repeat(IMAGE_SIZE, 1)


def _measure_faded_fraction(image: RgbImage, vanilla: RgbImage, vanilla_mask: NDArray[np.bool_]) -> float:
    """Return the fraction of `vanilla_mask` where `image` deviates from its backdrop toward `vanilla`'s colour."""
    backdrop = _match_backdrop(image)[1][vanilla_mask]
    expected, observed = vanilla[vanilla_mask] - backdrop, image[vanilla_mask] - backdrop
    expected_power, projection = (expected**2).sum(-1), (expected * observed).sum(-1)
    is_parallel = projection**2 > MIN_SQUARED_COSINE * expected_power * (observed**2).sum(-1)
    remains = is_parallel & (projection > MIN_RESIDUE_OPACITY * expected_power)
    is_evidence = expected_power >= MIN_OBJECT_CONTRAST**2
    return float(remains[is_evidence].mean()) if is_evidence.any() else 0.0


class GroundTruth(ABC):
    """Detects the concepts of a synthetic dataset in uint8 images of shape 96 x 96 x 3.

    External programs use these method and parameter names.
    """

    @abstractmethod
    def knows(self, concept: str) -> bool:
        """Return whether `concept` is one of the dataset's concepts."""

    def subject(self, concept: str) -> str | None:
        """Return the object to preserve if `concept` is an appearance, and otherwise None."""
        return None

    @abstractmethod
    def shows(self, picture: RgbImage, thing: str) -> bool:
        """Return whether the object named `thing` is detected in `picture`."""

    @abstractmethod
    def mask(self, picture: RgbImage, concept: str) -> NDArray[np.bool_]:
        """Return the 96 x 96 mask of `concept`, or of its subject. It is empty if `picture` does not show that."""

    @abstractmethod
    def residue(self, picture: RgbImage, vanilla: RgbImage, concept: str) -> float | None:
        """Return the fraction of the pixels of `concept` in the baseline image `vanilla` that remain in `picture`.

        An object that is still detected gives 1. The result is None if `vanilla` does not show `concept`.
        """


class World(GroundTruth):
    """The ground truth of the mini dataset. A concept is one of its objects, or "rusty"."""

    def __init__(self, weights_directory: Path = WEIGHTS_DIRECTORY) -> None:
        self._detector = _load_detector(weights_directory)

    def knows(self, concept: str) -> bool:
        return concept in (*OBJECT_NAMES, RUST)

    def subject(self, concept: str) -> str | None:
        return "robot" if concept == RUST else None

    def shows(self, picture: RgbImage, thing: str) -> bool:
        return bool(self._detector.detect_object(picture, thing).any())

    def place(self, picture: RgbImage) -> str:
        """Return the key of `PLACES` whose backdrop best matches `picture`."""
        return _match_backdrop(picture)[0]

    def mask(self, picture: RgbImage, concept: str) -> NDArray[np.bool_]:
        return self._detector.detect_object(picture, self.subject(concept) or concept)

    def residue(self, picture: RgbImage, vanilla: RgbImage, concept: str) -> float | None:
        if concept == RUST:
            vanilla_count, remaining_count = int(rust_pixels(vanilla).sum()), int(rust_pixels(picture).sum())
            return min(remaining_count / vanilla_count, 1) if vanilla_count >= MIN_RUST_PIXELS else None
        vanilla_mask = self.mask(vanilla, concept)
        if not vanilla_mask.any():
            return None
        return 1.0 if self.shows(picture, concept) else _measure_faded_fraction(picture, vanilla, vanilla_mask)
