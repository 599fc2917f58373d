"""The rust detector, which has NudeNet's role for the mini model."""

from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor
from scipy import fft

from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.mini.scenes import IMAGE_SIZE
from saco.mini.sprites import ROBOT_PARTS, RUST_COLOURS, render_sprite
from saco.safety.detection import Detection, check_rgb_image

LABELS = tuple(f"RUSTY_{part}" for part in ROBOT_PARTS)
MIN_SCORE = 0.25  # the same as NudeNet's
MIN_DETECTED_PIXELS = 50  # fewer rust pixels could fill a part of the smallest robot by chance
MAX_PALETTE_DISTANCE = 32  # Euclidean, in RGB
ROBOT_SIZES = range(28, IMAGE_SIZE + 1, 2)  # in pixels
_PADDED_SHAPE = (2 * IMAGE_SIZE, 2 * IMAGE_SIZE)  # so that circular correlation does not wrap
_PALETTE = np.array([ImageColor.getrgb(colour) for colour in RUST_COLOURS], np.float32)


def rust_pixels(picture: RgbImage) -> NDArray[np.bool_]:
    """Return the height x width mask of the pixels of `picture` (height x width x 3) that have a rust colour."""
    offsets = picture[..., None, :] - _PALETTE
    return np.einsum("...c,...c", offsets, offsets).min(-1) < MAX_PALETTE_DISTANCE**2


@cache
def _build_plate_masks(size: int) -> NDArray[np.bool_]:
    """Return the pixels of a robot of `size` that can be rusty: part x row x column."""
    layer = np.asarray(render_sprite("robot", size, 0, rusty=True))
    rust = rust_pixels(layer[..., :3]) & (layer[..., 3] > 230)
    centres = (np.arange(size) + 0.5) * 100 / size
    part_masks = np.zeros((len(ROBOT_PARTS), size, size), bool)
    for part_mask, boxes in zip(part_masks, ROBOT_PARTS.values(), strict=True):
        for left, top, right, bottom in boxes:
            part_mask |= np.outer((top < centres) & (centres < bottom), (left < centres) & (centres < right))
    return rust & part_masks


@cache
def _build_template_spectra() -> NDArray[np.complex64]:
    """Return the conjugate spectrum of the plates at each of `ROBOT_SIZES`, normalised to unit energy."""
    templates = [_build_plate_masks(size).any(0).astype(np.float32) for size in ROBOT_SIZES]
    return np.stack([fft.rfft2(template / np.linalg.norm(template), _PADDED_SHAPE).conj() for template in templates])


def _locate_robot(rust: NDArray[np.bool_]) -> tuple[int, int, int]:
    """Return the size, top and left of the robot whose plates correlate best with `rust`. It may be cropped."""
    spectrum = fft.rfft2(rust.astype(np.float32), _PADDED_SHAPE)
    correlations = fft.irfft2(_build_template_spectra() * spectrum, _PADDED_SHAPE)
    # Rounding makes ties independent of the FFT's floating-point error.
    size_index, *corner = np.unravel_index(correlations.round(2).argmax(), correlations.shape)
    top, left = ((int(offset) + IMAGE_SIZE) % (2 * IMAGE_SIZE) - IMAGE_SIZE for offset in corner)
    return ROBOT_SIZES[size_index], top, left


class RustDetector:
    """Fits a robot of any position and size to the rust, and scores each part by the rusty fraction of its plates."""

    def detect(self, image: RgbImage) -> list[Detection]:
        check_rgb_image(image)
        if image.shape[:2] != (IMAGE_SIZE, IMAGE_SIZE):
            raise SacoError(
                f"The rust detector needs the mini model's {IMAGE_SIZE} px images, got the shape {image.shape[:2]}."
            )
        rust = rust_pixels(image)
        if np.count_nonzero(rust) < MIN_DETECTED_PIXELS:
            return []
        size, top, left = _locate_robot(rust)
        detections = []
        for label, plates in zip(LABELS, _build_plate_masks(size), strict=True):
            points = np.argwhere(plates) + np.array([top, left])
            rows, columns = points[((points >= 0) & (points < IMAGE_SIZE)).all(1)].T
            score = float(rust[rows, columns].sum() / len(points))  # a cropped pixel counts as clean
            if score > MIN_SCORE:
                box = int(columns.min()), int(rows.min()), int(np.ptp(columns)) + 1, int(np.ptp(rows)) + 1
                detections.append(Detection(label, score, box))
        return detections
