"""The keys and values of earlier scales, in buffers that are allocated once per batch."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor


class KeyValueCache:
    """One buffer per block, 2 (keys and values) x B x tokens x heads x head size.

    No later scale attends to the last of `token_counts`, so the blocks do not store it. They take turns in one buffer
    that has room for all scales. `length` is the number of tokens that are stored.
    """

    def __init__(
        self,
        block_count: int,
        row_count: int,
        token_counts: Sequence[int],
        head_shape: tuple[int, int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        def allocate_buffer(token_count: int) -> Tensor:
            return torch.empty(2, row_count, token_count, *head_shape, dtype=dtype, device=device)

        self.length = 0
        self._capacity = sum(token_counts[:-1])
        self._block_buffers = [allocate_buffer(self._capacity) for _ in range(block_count)]
        self._shared_buffer = allocate_buffer(sum(token_counts))

    def get_block_view(self, block_index: int, new_token_count: int) -> Tensor:
        """Return a block's stored keys and values, followed by `new_token_count` entries for the block to write."""
        buffer, end = self._block_buffers[block_index], self.length + new_token_count
        if end <= self._capacity:
            return buffer[:, :, :end]
        view = self._shared_buffer[:, :, :end]
        view[:, :, : self.length] = buffer[:, :, : self.length]
        return view

    def truncate_batch(self, row_count: int) -> None:
        """Keep only the first `row_count` rows of the batch, without copying."""
        self._block_buffers = [buffer[:, :row_count] for buffer in self._block_buffers]
        self._shared_buffer = self._shared_buffer[:, :row_count]

    def move_rows(self, rows: list[int]) -> "KeyValueCache":
        """Return a cache of only the batch indices `rows`, and empty this one.

        The blocks move one at a time, so the device never holds two complete caches.
        """
        subset = copy.copy(self)
        subset._block_buffers = []
        while self._block_buffers:
            buffer = self._block_buffers.pop(0)
            subset._block_buffers.append(buffer.new_empty(2, len(rows), *buffer.shape[2:]))
            subset._block_buffers[-1][:, :, : self.length] = buffer[:, rows, : self.length]
        subset._shared_buffer = self._shared_buffer.new_empty(2, len(rows), *self._shared_buffer.shape[2:])
        return subset
