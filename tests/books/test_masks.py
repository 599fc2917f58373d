"""Masks on token grids."""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from saco.books.gate import locate_region
from saco.books.masks import resize_mask, select_top_fraction


@pytest.mark.parametrize(("size", "fraction", "count"), [(16, 0.2, 3), (4, 0.2, 1), (180, 0.35, 63), (9, 1, 9)])
def test_the_top_fraction_is_rounded_down_but_never_empty(size, fraction, count):
    [mask] = select_top_fraction(np.arange(size, dtype=float)[None], fraction)
    assert np.flatnonzero(mask).tolist() == list(range(size - count, size))


@given(st.lists(st.booleans(), min_size=1, max_size=12), st.integers(1, 12))
def test_resizing_selects_the_overlapping_intervals(row, target_size):
    def has_overlap(source, target):
        start = max(Fraction(source, len(row)), Fraction(target, target_size))
        return start < min(Fraction(source + 1, len(row)), Fraction(target + 1, target_size))

    sources = np.flatnonzero(row).tolist()
    expected = [any(has_overlap(source, target) for source in sources) for target in range(target_size)]
    assert resize_mask(np.array([row]), (1, target_size))[0].tolist() == expected


def test_a_region_includes_weak_cells_only_if_they_are_connected_to_its_core():
    logits = torch.full((12, 12), -8.0)
    logits[2, 2], logits[2, 3:8], logits[9, 9] = 10, 1, 3
    expected = np.zeros((12, 12), bool)
    expected[1:4, 1:4] = expected[2, 3:8] = True
    assert np.array_equal(locate_region(logits, (12, 12)), expected)
