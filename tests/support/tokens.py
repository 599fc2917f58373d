"""Helpers for token arrays."""

import numpy as np

from saco.books.matching import unpack_codes


def make_tokens(codes, width=8):
    """Return the tokens of `width` bits whose codes are the given small integers."""
    return unpack_codes(np.array(codes, np.uint64), width)


def have_equal_tokens(first, second):
    return len(first.tokens) == len(second.tokens) and all(map(np.array_equal, first.tokens, second.tokens))
