"""Draws token-level masks and logit maps over images."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from saco.books.masks import dilate_mask

OUTLINE_COLOR = (255, 0, 255)
TINT_COLOR = (255, 0, 0)
MAX_TINT_OPACITY = 0.6
SEPARATOR_PIXELS = 4


def outline_region(image: Image.Image, region: NDArray[np.bool_]) -> Image.Image:
    """Return `image` with the border of `region`, a mask on any grid, drawn on it."""
    pixel_region = np.asarray(Image.fromarray(region).resize(image.size, Image.Resampling.NEAREST))
    line_width = max(max(image.size) // 200, 1)
    outlined = np.array(image)
    outlined[pixel_region & dilate_mask(~pixel_region, line_width)] = OUTLINE_COLOR
    return Image.fromarray(outlined)


def tint_logit_map(image: Image.Image, logits: NDArray[np.floating]) -> Image.Image:
    """Return `image` tinted in proportion to the sigmoid of `logits`, a map on any grid."""
    probabilities = (1 + np.tanh(logits.astype(np.float32) / 2)) / 2
    opacity = Image.fromarray((255 * MAX_TINT_OPACITY * probabilities).astype(np.uint8))
    tint = Image.new("RGB", image.size, TINT_COLOR)
    return Image.composite(tint, image, opacity.resize(image.size, Image.Resampling.NEAREST))


def join_images(images: Sequence[Image.Image]) -> Image.Image:
    """Return `images` side by side, each scaled to the height of the first."""
    height = images[0].height
    panels = [image.resize((max(round(image.width * height / image.height), 1), height)) for image in images]
    width = sum(panel.width + SEPARATOR_PIXELS for panel in panels) - SEPARATOR_PIXELS
    sheet, left = Image.new("RGB", (width, height), "white"), 0
    for panel in panels:
        sheet.paste(panel, (left, 0))
        left += panel.width + SEPARATOR_PIXELS
    return sheet
