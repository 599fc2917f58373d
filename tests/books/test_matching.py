"""Nearest-neighbour search among a book's tokens."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.tokens import make_tokens

from saco import Book, SacoError
from saco.books.matching import CodeIndex, pack_tokens, unpack_codes


def match_by_brute_force(book_tokens, tokens, radius):
    distances = (tokens[:, None] != book_tokens[None]).sum(-1)
    return np.where(distances.min(1) <= radius, distances.argmin(1), -1)


def sample_clustered_tokens(rng, centers, count, noise):
    return centers[rng.integers(len(centers), size=count)] ^ (rng.random((count, centers.shape[1])) < noise)


@given(
    st.integers(0, 2**32),
    st.sampled_from([1, 7, 16, 32, 41, 56, 64]),
    st.integers(0, 7),
    st.sampled_from([1, 40, 30_000]),
)
def test_matching_equals_match_by_brute_force(seed, width, radius, size):
    rng = np.random.default_rng(seed)
    centers = rng.random((20, width)) < 0.5
    book_tokens, tokens = (
        sample_clustered_tokens(rng, centers, size, 0.06),
        sample_clustered_tokens(rng, centers, 25, 0.1),
    )
    expected = match_by_brute_force(book_tokens, tokens, radius)
    assert np.array_equal(Book.from_tokens({9: book_tokens}).match(9, tokens, radius), expected)
    product_matches = CodeIndex(pack_tokens(book_tokens), width).find_nearest(
        pack_tokens(tokens), radius, torch.device("cpu")
    )[0]
    assert np.array_equal(product_matches, expected)


def test_tables_are_exact_on_a_large_dense_book():
    rng = np.random.default_rng(0)
    centers = rng.random((3, 32)) < 0.5
    book_tokens, tokens = (
        sample_clustered_tokens(rng, centers, 200_000, 0.08),
        sample_clustered_tokens(rng, centers, 60, 0.2),
    )
    index = CodeIndex(pack_tokens(book_tokens), 32)
    matches = index.find_nearest(pack_tokens(tokens), 3)[0]
    assert index._tables and 0 < (matches >= 0).sum() < 60
    assert np.array_equal(
        matches, np.concatenate([match_by_brute_force(book_tokens, chunk, 3) for chunk in np.split(tokens, 12)])
    )


def test_the_radius_is_inclusive_and_ties_go_to_the_lowest_index():
    book = Book.from_tokens({3: make_tokens([0b1100, 0b0011, 0b0011])})
    assert book.match(3, make_tokens([0b0011, 0b0101, 0b11110000, 0b0111]), radius=2).tolist() == [1, 0, -1, 1]
    assert book.match(3, make_tokens([[0b0101], [0b0011]]), radius=1).tolist() == [[-1], [1]]


def test_empty_books_and_queries():
    assert Book.from_tokens({3: make_tokens([])}).match(3, make_tokens([1]), 8).tolist() == [-1]
    assert Book.from_tokens({3: make_tokens([1])}).match(3, make_tokens([]), 8).tolist() == []


@given(st.integers(1, 64), st.integers(0, 2**32))
def test_packing_round_trips(width, seed):
    tokens = np.random.default_rng(seed).random((3, 2, width)) < 0.5
    assert np.array_equal(unpack_codes(pack_tokens(tokens), width), tokens)


@pytest.mark.parametrize(
    ("scale", "tokens", "radius", "message"),
    [
        (4, make_tokens([1]), 1, "no scale 4"),
        (3, make_tokens([1], 9), 1, "8 bits"),
        (3, make_tokens([1]), -1, "radius"),
        (3, [[-1] * 8], 1, "true"),
    ],
)
def test_an_invalid_query_is_rejected(scale, tokens, radius, message):
    with pytest.raises(SacoError, match=message):
        Book.from_tokens({3: make_tokens([1])}).match(scale, tokens, radius)
