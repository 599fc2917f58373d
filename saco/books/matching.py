"""Exact nearest-neighbour search among token codes under Hamming distance."""

import math
from functools import cache
from itertools import combinations

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from saco.core.errors import SacoError

Codes = NDArray[np.uint64]
Indices = NDArray[np.int64]
# A match is one integer, distance << 32 | index, so that the minimum is the nearest code with the lowest index.
Matches = NDArray[np.int64]
MAX_BITS = 64
_NO_MATCH = np.iinfo(np.int64).max
_MAX_SEGMENT_BITS = 19  # keeps a segment's table small
_MAX_PAIRS_PER_CHUNK = 2**18  # bounds memory, and keeps the work in the CPU cache
_MAX_PAIRS_PER_PRODUCT = 2**28
_LOOKUP_COST = 20  # of comparing a code that a table returns, relative to one in a linear scan


def pack_tokens(tokens: ArrayLike) -> Codes:
    """Return each of `tokens` (bool ... x bits) as one integer, with bit 0 lowest."""
    bits = np.asarray(tokens)
    if bits.ndim == 0 or not 0 < bits.shape[-1] <= MAX_BITS:
        raise SacoError(f"tokens must have 1 to {MAX_BITS} bits on the last axis, got the shape {bits.shape}.")
    if bits.dtype != bool and not np.isin(bits, (0, 1)).all():
        raise SacoError(f"tokens must contain only true and false, or 1 and 0, got other {bits.dtype} values.")
    padded = np.zeros((*bits.shape[:-1], MAX_BITS), bool)
    padded[..., : bits.shape[-1]] = bits
    return np.packbits(padded, axis=-1, bitorder="little").view("<u8")[..., 0]


def unpack_codes(codes: Codes, bits: int) -> NDArray[np.bool_]:
    code_bytes = np.ascontiguousarray(codes, "<u8")[..., None].view(np.uint8)
    return np.unpackbits(code_bytes, axis=-1, count=bits, bitorder="little").view(bool)


def compute_hamming_distance(first: Codes, second: Codes) -> NDArray[np.uint8]:
    return np.bitwise_count(first ^ second)


def get_search_device(tokens: torch.Tensor) -> torch.device | None:
    """Return the `device` for `CodeIndex.find_nearest`: that of `tokens`, or None on the CPU."""
    return None if tokens.is_cpu else tokens.device


@cache
def _list_flip_patterns(width: int, max_flips: int) -> Indices:
    """Return every integer of `width` bits that has at most `max_flips` set bits."""
    patterns = []
    for flip_count in range(max_flips + 1):
        for positions in combinations(range(width), flip_count):
            patterns.append(sum(1 << position for position in positions))
    return np.array(patterns)


class _SegmentTable:
    """The codes in buckets, keyed by the value of the `width` bits from bit `shift` up."""

    def __init__(self, codes: Codes, shift: int, width: int) -> None:
        self._shift, self._width = shift, width
        keys = self._extract_keys(codes)
        self._code_indices = np.argsort(keys.astype(np.min_scalar_type(2**width - 1)), kind="stable")
        self._sorted_codes = codes[self._code_indices]
        self._bucket_sizes = np.bincount(keys, minlength=2**width)
        self._bucket_starts = np.cumsum(self._bucket_sizes) - self._bucket_sizes

    def _extract_keys(self, codes: Codes) -> Indices:
        return ((codes >> np.uint64(self._shift)) & np.uint64(2**self._width - 1)).view(np.int64)

    def update_matches(self, queries: Codes, max_flips: int, radius: int, matches: Matches) -> None:
        """Improve `matches` in place with the codes whose key is within `max_flips` bits of a query's."""
        keys, patterns = self._extract_keys(queries), _list_flip_patterns(self._width, max_flips)
        block_size = max(_MAX_PAIRS_PER_CHUNK // len(patterns), 1)
        for block_start in range(0, len(queries), block_size):
            buckets = keys[block_start : block_start + block_size, None] ^ patterns
            chunk_ids = np.cumsum(self._bucket_sizes[buckets].sum(1)) // _MAX_PAIRS_PER_CHUNK
            for rows in np.split(np.arange(len(buckets)), np.flatnonzero(np.diff(chunk_ids)) + 1):
                sizes, starts = self._bucket_sizes[buckets[rows]], self._bucket_starts[buckets[rows]].ravel()
                ends = np.cumsum(sizes)
                # The concatenation of range(start, start + size) over all of these buckets.
                slots = np.repeat(starts - ends + sizes.ravel(), sizes.ravel()) + np.arange(ends[-1])
                query_indices = np.repeat(rows + block_start, sizes.sum(1))
                distances = compute_hamming_distance(self._sorted_codes[slots], queries[query_indices])
                hits = np.flatnonzero(distances <= radius)
                candidates = distances[hits].astype(np.int64) << 32 | self._code_indices[slots[hits]]
                np.minimum.at(matches, query_indices[hits], candidates)


class CodeIndex:
    """Multi-index hashing: two codes within r bits differ by at most r // m bits in one of their m segments.

    A large book is therefore searched through one table per segment. A small book, or a large radius, is scanned.
    """

    def __init__(self, codes: Codes, bits: int) -> None:
        self.codes, self.bits = codes, bits
        self._segment_count = math.ceil(bits / _MAX_SEGMENT_BITS)
        self._segment_width = math.ceil(bits / self._segment_count)
        self._tables: list[_SegmentTable] = []
        self._signs_by_device: dict[torch.device, torch.Tensor] = {}

    def find_nearest(self, queries: Codes, radius: int, device: torch.device | None = None) -> tuple[Indices, Indices]:
        """Return, per query, the lowest index among its nearest codes and the distance. Both are -1 beyond `radius`.

        With a `device`, the search is a matrix product on it, which suits a GPU.
        """
        unique_queries, inverse = np.unique(queries, return_inverse=True)
        if not len(self.codes):
            matches = np.full(len(unique_queries), _NO_MATCH)
        elif device is not None:
            matches = self._search_by_product(unique_queries, device)
        elif self._is_lookup_faster(radius):
            matches = self._search_tables(unique_queries, radius)
        else:
            matches = self._scan_codes(unique_queries)
        distances, indices = np.divmod(matches[inverse].reshape(queries.shape), 2**32)
        is_match = distances <= min(radius, self.bits)
        return np.where(is_match, indices, -1), np.where(is_match, distances, -1)

    def _is_lookup_faster(self, radius: int) -> bool:
        width = self._segment_width
        max_flips = min(radius // self._segment_count, width)
        bucket_count = self._segment_count * sum(math.comb(width, count) for count in range(max_flips + 1))
        return _LOOKUP_COST * bucket_count * (1 + len(self.codes) / 2**width) < len(self.codes)

    def _search_tables(self, queries: Codes, radius: int) -> Matches:
        if not self._tables:
            width = self._segment_width
            self._tables = [_SegmentTable(self.codes, index * width, width) for index in range(self._segment_count)]
        matches = np.full(len(queries), _NO_MATCH)
        for table in self._tables:
            table.update_matches(queries, radius // self._segment_count, radius, matches)
        return matches

    def _scan_codes(self, queries: Codes) -> Matches:
        chunk_size = max(_MAX_PAIRS_PER_CHUNK // len(self.codes), 1)
        dtype = np.min_scalar_type(2**self.bits - 1)  # half the bytes scan twice as fast
        queries, codes = queries.astype(dtype), self.codes.astype(dtype)
        matches = np.empty(len(queries), np.int64)
        for start in range(0, len(queries), chunk_size):
            chunk = slice(start, start + chunk_size)
            distances = compute_hamming_distance(queries[chunk, None], codes)
            indices = distances.argmin(1)
            matches[chunk] = distances[np.arange(len(indices)), indices].astype(np.int64) << 32 | indices
        return matches

    def _convert_to_signs(self, codes: Codes, device: torch.device) -> torch.Tensor:
        return torch.from_numpy(unpack_codes(codes, self.bits)).to(device, torch.float16) * 2 - 1

    def _search_by_product(self, queries: Codes, device: torch.device) -> Matches:
        if device not in self._signs_by_device:
            self._signs_by_device[device] = self._convert_to_signs(self.codes, device)
        chunks = self._convert_to_signs(queries, device).split(max(_MAX_PAIRS_PER_PRODUCT // len(self.codes), 1))
        # Sums of at most 64 signs are exact in fp16, and max returns the first of equal values.
        maxima = [(chunk @ self._signs_by_device[device].T).max(1) for chunk in chunks]
        dot_products = torch.cat([maximum.values for maximum in maxima])
        indices = torch.cat([maximum.indices for maximum in maxima])
        distances = (self.bits - dot_products.long()) // 2
        return (distances << 32 | indices).cpu().numpy()
