"""Boolean masks on token grids: selection, resizing and dilation."""

import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from saco.core.images import Grid

Mask = NDArray[np.bool_]


def select_top_fraction(attention: NDArray[np.floating], fraction: float) -> Mask:
    """Select the top `fraction` of the cells of each h x w map: rounded down, at least 1, ties to the lowest index."""
    flat_attention = attention.reshape(*attention.shape[:-2], -1)
    # In floating point, 0.35 of 180 would round down to 62.
    count = max(math.floor(Fraction(str(fraction)) * flat_attention.shape[-1]), 1)
    mask = np.zeros(flat_attention.shape, bool)
    np.put_along_axis(mask, np.argsort(-flat_attention, axis=-1, kind="stable")[..., :count], True, axis=-1)
    return mask.reshape(attention.shape)


def _build_overlap_matrix(target_size: int, source_size: int) -> Mask:
    """Return whether cell i of an axis of `target_size` cells overlaps cell j of one of `source_size`."""
    target, source = np.ogrid[:target_size, :source_size]
    return (target * source_size < (source + 1) * target_size) & (source * target_size < (target + 1) * source_size)


def resize_mask(mask: Mask, grid: Grid) -> Mask:
    """Return the cells of `grid` that overlap a true cell of `mask` (... x h x w)."""
    return _build_overlap_matrix(grid[0], mask.shape[-2]) @ mask @ _build_overlap_matrix(grid[1], mask.shape[-1]).T


def _build_band_matrix(size: int, radius: int) -> Mask:
    return abs(np.subtract.outer(np.arange(size), np.arange(size))) <= radius


def dilate_mask(mask: Mask, radius: int = 1) -> Mask:
    """Add the cells within `radius` cells of a true one, diagonals included."""
    return _build_band_matrix(mask.shape[-2], radius) @ mask @ _build_band_matrix(mask.shape[-1], radius)


def compute_padding_cells(twelfths: int, grid: Grid) -> int:
    """Convert `twelfths` of the image's longer side to cells of `grid`. A twelfth is at least one cell."""
    return twelfths * max(round(max(grid) / 12), 1)
