"""Sets up in-process commands, and reads the files that they write."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import saco
from saco import Book


def use_loaded_model(monkeypatch, model, batch_size=3):
    """Make `saco.load` return a copy of `model`, whatever --model says."""
    monkeypatch.setattr(saco, "load", lambda *_, **__: replace(model, batch_size=batch_size), raising=False)


def mark_sensitive(book):
    """Return a copy of `book` whose concepts are sensitive. Tests use the rusty robot in place of nudity."""
    return Book(tuple(replace(entry, sensitive=True) for entry in book.entries))


def read_pixels(path):
    return np.asarray(Image.open(path))


def is_pixelated(pixels):
    """Return whether a square image has no more colors than 12 x 12 blocks and their covering boxes give."""
    return len(np.unique(pixels.reshape(-1, 3), axis=0)) < 150


def read_verdicts(directory="out"):
    return [json.loads(line) for line in Path(directory, "verdicts.jsonl").read_text().splitlines()]


def read_directory(directory):
    """Return the content of each file that is not hidden, by name."""
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*")}
