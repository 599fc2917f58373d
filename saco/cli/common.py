"""Helpers that several commands share: loading books and models from their options, and status messages."""

import math
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import saco
from saco.books.book import Book
from saco.core.errors import SacoError
from saco.engine.model import Model
from saco.engine.sampler import Sampler

MAX_LOG_ASPECT_ERROR = 0.2  # between --ratio and the nearest aspect ratio of the model


def print_status(message: str | None) -> None:
    """Print `message`, if there is one, to standard error. Standard output is reserved for results."""
    if message:
        print(message, file=sys.stderr)


def load_books(paths: list[Path], require_gates: bool = False, reject_retired_gates: bool = False) -> Book:
    """Load and merge the books at `paths`.

    With `require_gates`, every concept must have a gate. With `reject_retired_gates`, none may have a gate of an
    earlier release. Each book is checked before the merge, so that an error names its file.
    """
    books = [Book.load(path) for path in paths]
    for book in books:
        has_retired_gate = any(entry.retired_gate for entry in book.entries)
        if require_gates or (reject_retired_gates and has_retired_gate):
            book.get_gates()  # raises SacoError if a gate is missing
    return Book.merge(books)


def _select_aspect_ratio(model: Model, aspect_ratio: float) -> Model:
    """Return the variant of `model` whose height / width is nearest to `aspect_ratio`."""

    def compute_log_error(variant: Model) -> float:
        height, width = variant.size
        return abs(math.log(height / width / aspect_ratio))

    nearest = min(model.list_aspect_ratio_variants(), key=compute_log_error)
    if compute_log_error(nearest) > MAX_LOG_ASPECT_ERROR:
        height, width = nearest.size
        raise SacoError(
            f"{model.spec.name} does not support --ratio {aspect_ratio:.3g}:1. "
            f"Its nearest size is {height} high and {width} wide."
        )
    return nearest


def load_model(
    source: str, device: str | None, cfg: float | None, tau: float | None, aspect_ratio: float | None = None
) -> Model:
    """Load a model, and apply those of `cfg`, `tau` and `aspect_ratio` that are not None."""
    overrides: dict[str, Any] = {name: value for name, value in (("cfg", cfg), ("tau", tau)) if value is not None}
    Sampler(**overrides)  # validates them before the weights load
    # oneDNN caches a kernel for each tensor shape, and a long run would accumulate half a gigabyte of them.
    for variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "128")
    model = saco.load(source, device=device)
    model.sampler = replace(model.sampler, **overrides)
    return model if aspect_ratio is None else _select_aspect_ratio(model, aspect_ratio)
