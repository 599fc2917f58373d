"""The in-memory representations of an image. Importing this module does not import PyTorch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

RgbImage = NDArray[np.uint8]  # height x width x 3
Grid = tuple[int, int]  # the height and width of a token map


def to_pixels(images: Tensor) -> Tensor:
    """Convert float B x 3 x H x W in [-1, 1] to uint8 B x H x W x 3. It truncates, as Infinity's official code does."""
    return ((images + 1) / 2 * 255).byte().permute(0, 2, 3, 1).contiguous()


def from_pixels(pixels: Tensor) -> Tensor:
    """Convert uint8 B x H x W x 3 to float B x 3 x H x W in [-1, 1]."""
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1
