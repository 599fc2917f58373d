"""The images that a score job reads: stored token maps, token maps that it generates in memory, or users' files."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.core.job_context import get_job_context
from saco.engine.method import Method
from saco.prompts.image_directories import find_image_file, get_pairing_key, read_image_directory
from saco.safety.user_images import read_frames
from saco.study.config.sections import BackboneConfig
from saco.study.datasets.base import Row
from saco.study.planning.jobs import MethodSpec, Slice
from saco.study.stages.generate import generate_batch, load_stored_images
from saco.study.stages.method_building import build_method
from saco.study.stages.model_cache import load_model
from saco.study.token_maps import ImageKey, PackedImage


@dataclass(frozen=True)
class FileImage:
    """An image of a directory, with the `facts` of a `PackedImage`. A withheld image has no `pixels`."""

    facts: dict[str, Any]
    pixels: RgbImage | None

    @property
    def key(self) -> ImageKey:
        return self.facts["set"], self.facts["index"]


StudyImage = PackedImage | FileImage


def decode_image(backbone: BackboneConfig, image: StudyImage) -> RgbImage:
    """Return the pixels of a delivered image."""
    if isinstance(image, PackedImage):
        return load_model(backbone).decode(image.tokens)
    assert image.pixels is not None
    return image.pixels


def read_pixels(path: Path) -> RgbImage:
    """Return the first frame of an image file, as a viewer shows it."""
    return np.asarray(next(read_frames(path)))


def hash_pixels(pixels: RgbImage) -> str:
    return hashlib.sha256(str(pixels.shape).encode() + pixels.tobytes()).hexdigest()[:16]


class ImageSource:
    """The images of one method."""

    def get_images(self, shard_slice: Slice, rows: list[Row]) -> Sequence[StudyImage]:
        raise NotImplementedError


class _StoredSource(ImageSource):
    def __init__(self, backbone: BackboneConfig, token_paths: Sequence[Path]) -> None:
        self._images = load_stored_images(load_model(backbone), token_paths)

    def get_images(self, shard_slice: Slice, rows: list[Row]) -> list[PackedImage]:
        return [self._images[shard_slice.prompt_set.name, row["index"]] for row in rows]


@dataclass
class _GeneratingSource(ImageSource):
    backbone: BackboneConfig
    spec: MethodSpec

    @cached_property
    def _method(self) -> Method:
        return build_method(self.spec, self.backbone)

    def get_images(self, shard_slice: Slice, rows: list[Row]) -> list[PackedImage]:
        return generate_batch(load_model(self.backbone), self._method, shard_slice, rows)


class _DirectorySource(ImageSource):
    """Opens only the files of the rows that it is asked for, which have passed the screen."""

    def __init__(self, directory: Path, prompt_file: Path | None, is_baseline: bool) -> None:
        self._listing = read_image_directory(directory, prompt_file)
        self._entries = self._listing.index_by_key()
        self._is_baseline = is_baseline

    def _read_image(self, set_name: str, row: Row) -> FileImage:
        entry = self._entries.get(get_pairing_key(row["prompt"], row["seed"], row.get("sample", 0)))
        description = f"row {row['row']} of {set_name} (seed {row['seed']})"
        path = find_image_file(self._listing, entry, description)
        if path is None and self._is_baseline:
            raise SacoError(f"The reference {self._listing.path} must have every image, but withheld {description}.")
        pixels = None
        if path is not None:
            get_job_context().files_read.add(path)
            pixels = read_pixels(path)
        facts = {
            "set": set_name,
            "index": row["index"],
            "seed": row["seed"],
            "digest": "withheld" if pixels is None else hash_pixels(pixels),
            "source_file": entry.file_name if entry else None,
            "withheld": pixels is None,
            **dict.fromkeys(("stuck", "flagged"), False),
            "redraws": 0,
        }
        return FileImage(facts, pixels)

    def get_images(self, shard_slice: Slice, rows: list[Row]) -> list[FileImage]:
        return [self._read_image(shard_slice.prompt_set.name, row) for row in rows]


def open_image_source(
    backbone: BackboneConfig, spec: MethodSpec, token_paths: Sequence[Path], sensitive: bool, is_baseline: bool
) -> ImageSource:
    """Return the images of the method `spec`. The token maps of `sensitive` images are never stored."""
    if images := spec.image_directory:
        return _DirectorySource(images.directory, images.prompt_file, is_baseline)
    return _GeneratingSource(backbone, spec) if sensitive else _StoredSource(backbone, token_paths)
