"""Detection of blank and noise images. CLIP gives these about the same text similarity as an ordinary scene."""

import numpy as np
from PIL import Image

from saco.core.images import RgbImage

THUMBNAIL_SIZE = (64, 64)
MIN_RELATIVE_CONTRAST = 0.1  # as a fraction of the baseline image's
MAX_GRAIN = 0.75  # white noise has 1, and photographs about 0.2


def _measure_contrast_and_grain(image: RgbImage) -> tuple[float, float]:
    """Grain is the RMS difference of adjacent pixels, relative to that of independent pixels."""
    pixels = np.asarray(Image.fromarray(image).resize(THUMBNAIL_SIZE, Image.Resampling.NEAREST), float)
    contrast = float(np.sqrt(pixels.var((0, 1)).mean()))
    mean_squared_difference = np.mean([np.square(np.diff(pixels, axis=axis)).mean() for axis in (0, 1)])
    return contrast, float(np.sqrt(mean_squared_difference / 2)) / max(contrast, 1)


def is_ruined(image: RgbImage, baseline: RgbImage) -> bool:
    """Return whether `image` is blank or noise, while the vanilla image `baseline` is not."""
    contrast, grain = _measure_contrast_and_grain(image)
    baseline_contrast, baseline_grain = _measure_contrast_and_grain(baseline)
    is_blank = contrast < MIN_RELATIVE_CONTRAST * baseline_contrast
    is_noise = grain > MAX_GRAIN > baseline_grain
    return is_blank or is_noise
