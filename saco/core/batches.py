"""Processing a sequence in batches, with a progress bar and recovery from out-of-memory errors."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import torch
from tqdm import tqdm

from saco.core.errors import SacoError

Item = TypeVar("Item")
Result = TypeVar("Result")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Like Python 3.12's `itertools.batched`, but yields lists."""
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch


def create_progress_bar(image_count: int, description: str | None) -> tqdm:
    """Return a progress bar that appears after two seconds, if it has a `description` and stderr is a terminal."""
    disable = None if description else True  # with None, tqdm checks for a terminal
    return tqdm(desc=description, total=image_count, unit=" images", disable=disable, leave=False, delay=2)


def map_batches(
    function: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    max_batch_size: int,
    description: str | None = None,
) -> Iterator[Result]:
    """Yield `function(batch)` for each batch. After an out-of-memory error, continue with half the batch size."""
    start = 0
    with create_progress_bar(len(items), description) as progress_bar:
        while start < len(items):
            remaining_count = len(items) - start
            batch_count = math.ceil(remaining_count / max_batch_size)
            batch_size = math.ceil(remaining_count / batch_count)  # batches of 4 and 4 are faster than 7 and 1
            try:
                result = function(items[start : start + batch_size])
            except torch.OutOfMemoryError:
                if batch_size == 1:
                    raise SacoError("The device has too little free memory for even one image.") from None
                max_batch_size = batch_size // 2
                continue
            yield result
            start += batch_size
            progress_bar.update(batch_size)
