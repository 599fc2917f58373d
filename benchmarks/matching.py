"""Times Book.match against a dense torch.cdist, which the paper's authors use: python -m benchmarks.matching"""

import argparse
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.timing import measure_seconds, time_call
from saco import Book

BIT_COUNT, RADIUS, SCALE = 32, 3, 9


def match_with_cdist(entries: NDArray[np.bool_], tokens: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the index of each token's nearest entry within the Hamming distance `RADIUS`, or -1."""
    entry_vectors = torch.from_numpy(entries).float()
    matches = []
    for token_vectors in torch.from_numpy(tokens).float().split(100):
        distances, indices = torch.cdist(token_vectors, entry_vectors).min(1)
        matches.append(torch.where(distances**2 < RADIUS + 0.5, indices, -1))
    return torch.cat(matches).numpy()


def compare_matchers(name: str, entries: NDArray[np.bool_], tokens: NDArray[np.bool_]) -> None:
    match_indexed = partial(Book.from_tokens({SCALE: entries}).match, SCALE, tokens, RADIUS)
    match_dense = partial(match_with_cdist, entries, tokens)
    cold_seconds = measure_seconds(match_indexed)
    warm_seconds = measure_seconds(match_indexed, 5)
    expected, dense_seconds = time_call(match_dense)
    dense_seconds = min(dense_seconds, measure_seconds(match_dense))
    if not np.array_equal(match_indexed(), expected):
        raise SystemExit(f"{name}: Book.match and torch.cdist return different matches.")
    print(f"{name}: {warm_seconds * 1000:.1f} ms, or {cold_seconds * 1000:.0f} ms with indexing")
    print(f"  cdist {dense_seconds:.2f} s, {dense_seconds / warm_seconds:.0f}x, identical matches")


def sample_tokens(
    rng: np.random.Generator, centres: NDArray[np.bool_], flip_probability: float, count: int
) -> NDArray[np.bool_]:
    """Return `count` random rows of `centres`, with each bit flipped with `flip_probability`."""
    tokens = centres[rng.integers(len(centres), size=count)]
    return tokens ^ (rng.random(tokens.shape, np.float32) < flip_probability)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=1500)
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    for cluster_count, flip_probability in ((1, 0.5), (2000, 0.08), (100, 0.12)):
        centres = rng.random((cluster_count, BIT_COUNT)) < 0.5
        entries = sample_tokens(rng, centres, flip_probability, options.entries)
        tokens = sample_tokens(rng, centres, flip_probability, options.tokens)
        compare_matchers(f"{cluster_count} clusters" if cluster_count > 1 else "uniform", entries, tokens)


if __name__ == "__main__":
    main()
