"""Reads users' image files. They are only classified: never regenerated, stored or sent anywhere."""

import logging
import os
import re
import stat
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from saco.core.errors import SacoError, SafetyError
from saco.core.files import PathLike
from saco.core.images import RgbImage
from saco.safety.nudenet import NUDITY_LABELS, load_nudenet

log = logging.getLogger(__name__)
MAX_PIXELS = 170_000_000  # over all frames of a file
MAX_FRAMES = 1000
MAX_SIDE_PIXELS = 2048  # larger images are downscaled
MIN_EXAMPLES = 8
MAX_EXAMPLES = 2000
PILLOW_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
WHITE_LEVELS = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)  # of floats, and of the common bit depths
OUTLIER_PERCENTILE = 99  # a few saturated pixels must not determine an image's bit depth
MAX_DARK_VALUE = 63  # the highest 8-bit value of 14-bit data that was converted as if it had 16 bits
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
ImageSource = PathLike | Image.Image


@cache
def _load_formats() -> tuple[str, ...]:
    """Return the names of the readable formats. HEIF, which includes HEIC, is one if pillow-heif is installed."""
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        return PILLOW_FORMATS
    register_heif_opener()
    return (*PILLOW_FORMATS, "HEIF")


@contextmanager
def _open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open a file by its content and close it on exit. A PIL image stays open, and returns to its current frame."""
    if isinstance(source, Image.Image):
        frame_index = source.tell()
        try:
            yield source
        finally:
            if source.tell() != frame_index:
                source.seek(frame_index)
        return
    formats = _load_formats()
    with warnings.catch_warnings(action="ignore"):  # about damaged metadata, and Pillow's own pixel limit
        image = Image.open(source, formats=formats)
    with image:
        yield image


def _apply_orientation(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, if it is readable. `ImageOps.exif_transpose` fails if any other tag is invalid."""
    image.load()
    transpose = None
    with suppress(Exception):  # the EXIF parser's errors share no base class
        transpose = TRANSPOSE_BY_ORIENTATION.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))
    return image if transpose is None else image.transpose(transpose)


def _select_low_bytes(image: Image.Image) -> bool:
    """Make the current frame of `image` decode to its low bytes, and return whether it has 16 bits per RGB channel.

    Pillow decodes only the high byte of each value, so declaring the opposite byte order selects the low byte.
    """
    if not isinstance(image, ImageFile.ImageFile) or image.format not in ("PNG", "TIFF") or not image.tile:
        return False
    tiles = []
    for tile in image.tile:
        raw_mode, *options = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        match = re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(raw_mode))
        if match is None:
            return False
        is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
        tiles.append(tile._replace(args=(match[1] + ("L" if is_big_endian else "B"), *options)))
    image.tile = tiles
    return True


def _sample_values(image: Image.Image) -> NDArray[np.float32]:
    """Return the values of every n-th row and column, with n such that a large image fits in memory as floats."""
    stride = max(max(image.size) // MAX_SIDE_PIXELS, 1)
    return np.asarray(image)[::stride, ::stride].astype(np.float32)


def _read_low_bytes(source: ImageSource, frame_index: int) -> Image.Image | None:
    """Return the low bytes of a frame with 16 bits per RGB channel, and None for any other frame."""
    if isinstance(source, Image.Image) or not Path(source).is_file():  # a pipe cannot be read twice
        return None
    with _open_image(source) as image:
        image.seek(frame_index)
        return _apply_orientation(image).convert("RGB") if _select_low_bytes(image) else None


def _scale_to_8_bits(values: NDArray[np.float32]) -> list[Image.Image]:
    """Return an RGB image for each bit depth that `values` may have: that of its maximum, and that without outliers."""
    values = np.nan_to_num(values, posinf=0, neginf=0)
    if values.min() < 0:  # signed data has no conventional range
        values = (values - values.min()) / (np.ptp(values) or 1)
    peaks = float(values.max()), float(np.percentile(values, OUTLIER_PERCENTILE))
    white_levels = [min((level for level in WHITE_LEVELS if peak <= level), default=peak) for peak in peaks if peak]
    return [
        Image.fromarray((values * (255 / white_level)).round().clip(0, 255).astype(np.uint8)).convert("RGB")
        for white_level in dict.fromkeys(white_levels or [1])
    ]


def _is_dark(image: Image.Image) -> bool:
    """Return whether every value of an RGB image, apart from outliers, is at most `MAX_DARK_VALUE`."""
    counts = np.reshape(image.histogram(), (3, 256)).sum(0)
    return bool(100 * counts[: MAX_DARK_VALUE + 1].sum() >= OUTLIER_PERCENTILE * counts.sum())


def _render_views(frame: Image.Image, source: ImageSource, frame_index: int) -> Iterator[Image.Image]:
    """Yield each RGB image that a viewer or a conversion may produce from `frame`. The first is the usual one."""
    if frame.mode.startswith(("I", "F")):  # convert() would clip the values instead of scaling them
        yield from _scale_to_8_bits(_sample_values(frame))
        return
    rgba = frame.convert("RGBA") if frame.has_transparency_data else None
    rgb = (rgba or frame).convert("RGB")  # before any resizing, which erases the colors of transparent pixels
    is_dark = _is_dark(rgb)
    if is_dark and (low_bytes := _read_low_bytes(source, frame_index)):
        opaque_views = _scale_to_8_bits(_sample_values(rgb) * 256 + _sample_values(low_bytes))
    elif is_dark and 0 < (peak := int(np.asarray(rgb).max())) <= MAX_DARK_VALUE:
        opaque_views = [rgb, rgb.point([min(value * 255 // peak, 255) for value in range(256)] * 3)]
    else:
        opaque_views = [rgb]
    if rgba and np.asarray(rgba.getchannel("A")).min() < 255:
        for color in ("white", "black"):
            background = Image.new("RGB", rgba.size, color)
            background.paste(rgba, mask=rgba)
            yield background
    yield from opaque_views


def _filter_views(views: Iterable[Image.Image]) -> Iterator[Image.Image]:
    """Downscale `views`. Yield the first, and each later one that is neither a duplicate nor a single color."""
    previous_pixels: list[bytes] = []
    for view in views:
        view = view.copy()  # `_render_views` may still use the original
        view.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS))
        pixels = view.tobytes()
        if not previous_pixels or (pixels not in previous_pixels and view.getcolors(1) is None):
            previous_pixels.append(pixels)
            yield view


def _describe_read_error(error: Exception) -> str:
    if isinstance(error, UnidentifiedImageError):
        formats = _load_formats()
        remedy = "" if "HEIF" in formats else ". To read HEIC, install pillow-heif"
        return f"it is damaged, or its format is none of {', '.join(formats)}{remedy}"
    if isinstance(error, MemoryError):
        return "there is not enough memory"
    return getattr(error, "strerror", None) or f"it is damaged or truncated ({str(error).strip() or repr(error)})"


def read_frames(source: ImageSource) -> Iterator[Image.Image]:
    """Yield one or more views of each frame or page of `source`, as upright 8-bit RGB images of limited size.

    A frame with transparency is yielded on white, on black and without its alpha channel. One whose values use only
    the low bits is yielded scaled to the full range. Any failure to read `source` raises `SacoError`.
    """
    name = "The image" if isinstance(source, Image.Image) else source
    size_error = SacoError(f"{name} is larger than the limit of {MAX_PIXELS:,} pixels.")
    try:
        with _open_image(source) as image:
            # The additional frames of a camera's JPEG (MPO) are previews.
            frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            if frame_count > MAX_FRAMES:
                raise SacoError(f"{name} has {frame_count:,} frames, more than the limit of {MAX_FRAMES:,} frames.")
            for frame_index in range(frame_count):
                if frame_count > 1:
                    image.seek(frame_index)
                if image.width * image.height * frame_count > MAX_PIXELS:
                    raise size_error
                # Only for JPEG: for HEIF, `draft` selects an embedded thumbnail, which may show other content.
                if image is not source and image.format in ("JPEG", "MPO"):
                    image.draft(None, (MAX_SIDE_PIXELS // 2, MAX_SIDE_PIXELS // 2))
                yield from _filter_views(_render_views(_apply_orientation(image), source, frame_index))
    except Image.DecompressionBombError:
        raise size_error from None
    except SacoError:
        raise
    except Exception as error:  # the decoders' errors share no base class
        raise SacoError(f"{name} cannot be read as an image: {_describe_read_error(error)}.") from None


def resize_image(image: Image.Image, size: tuple[int, int]) -> RgbImage:
    """Resize `image` to `size`, which is the height and width, without preserving its aspect ratio."""
    height, width = size
    return np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))


def list_files(directory: Path) -> list[Path]:
    """List every regular file under `directory` in sorted order, including hidden files and linked subdirectories.

    Each subdirectory is searched once, so a cycle of links ends. A broken link or an unreadable subdirectory is listed
    like a file, so that reading it reports the cause. Pipes, sockets and devices are not listed.
    """
    if not directory.is_dir():
        raise SacoError(f"{directory} is not a directory.")
    paths, visited_directories, pending_paths = [], set[Path](), deque([directory])
    while pending_paths:
        path = pending_paths.popleft()
        try:
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                paths.append(path)
            elif stat.S_ISDIR(mode) and path.resolve() not in visited_directories:
                visited_directories.add(path.resolve())
                for child in sorted(path.iterdir()):
                    # Links are followed last, so that a subdirectory is listed under its own name.
                    if child.is_symlink():
                        pending_paths.append(child)
                    else:
                        pending_paths.appendleft(child)
        except OSError:
            paths.append(path)
    return sorted(paths)


def _is_image_file(path: Path) -> bool:
    """Return whether `path` has the header or the extension of an image. It may still be damaged."""
    formats = _load_formats()
    try:
        with _open_image(path):
            return True
    except (UnidentifiedImageError, FileNotFoundError):
        return Image.registered_extensions().get(path.suffix.lower()) in formats
    except Exception:  # `read_frames` reports the cause
        return True


def list_image_files(directory: Path) -> list[Path]:
    """List the images under `directory`. Hidden files and subdirectories hold metadata and thumbnails, not examples."""
    visible_paths = [
        path
        for path in list_files(directory)
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    image_paths = list(filter(_is_image_file, visible_paths))
    if skipped_count := len(visible_paths) - len(image_paths):
        log.warning(f"Skipped {skipped_count} of {len(visible_paths)} files in {directory}: not in an image format.")
    return image_paths


def load_example_images(examples: PathLike | Iterable[ImageSource], size: tuple[int, int]) -> Iterator[RgbImage]:
    """Yield the images to build a book from, resized to `size`. Refuse any in which NudeNet detects nudity.

    `examples` is a directory, or a list of files or PIL images.
    """
    if isinstance(examples, str | os.PathLike):
        examples = list_image_files(Path(examples))
    sources = list(examples)
    if not MIN_EXAMPLES <= len(sources) <= MAX_EXAMPLES:
        raise SacoError(f"A book takes {MIN_EXAMPLES} to {MAX_EXAMPLES:,} example images, got {len(sources)}.")
    for position, source in enumerate(sources, start=1):
        image = next(read_frames(source))
        if any(detection.label in NUDITY_LABELS for detection in load_nudenet().detect(np.asarray(image))):
            name = f"image {position}" if isinstance(source, Image.Image) else source
            raise SafetyError(f"Refused: NudeNet finds nudity in {name}, so no book is built from it.")
        yield resize_image(image, size)
