"""saco check: detects a book's concepts in existing images."""

import json
from pathlib import Path

import saco
from saco.books.classification import check_pictures
from saco.cli.common import load_books
from saco.core.errors import SacoError
from saco.moderation.moderator import check_gate_labels
from saco.safety.user_images import list_files


def check_images(paths: list[Path], book_paths: list[Path], model_source: str, device: str | None) -> None:
    """Print one line of JSON per file. Each of `paths` is a file, or a directory that is searched recursively."""
    book = load_books(book_paths, require_gates=True)
    check_gate_labels(book.entries)
    image_paths: list[Path] = []
    for path in paths:
        image_paths += list_files(path) if path.is_dir() else [path]
    if not image_paths:
        raise SacoError(f"{paths[0]} contains no images, nor any other file.")
    model, error_count = saco.load(model_source, device=device), 0
    for path, result in zip(image_paths, check_pictures(model, book, image_paths), strict=True):
        print(json.dumps({"file": str(path), **result}), flush=True)
        if "error" in result:
            error_count += 1
    if error_count:
        raise SacoError(f"{error_count} of {len(image_paths)} files could not be read as images, and count as flagged.")
