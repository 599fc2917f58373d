"""Classifies existing images with a book's gates, and locates the concepts in them."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, product
from typing import Any

import numpy as np
from PIL import Image

from saco.books.book import Book, check_book_type
from saco.books.gate import locate_region
from saco.books.pixel_gate import PixelEvaluator
from saco.core.batches import batched
from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.engine.generation import compute_bounding_box
from saco.engine.model import Model
from saco.safety.user_images import ImageSource, read_frames, resize_image

MAX_ASPECT_DISTORTION = 1.25  # an image whose aspect ratio differs more from the model's is also classified in crops
MAX_CROP_COUNT = 32
MAX_FLAT_RANGE = 1  # per channel, of 255
# Each image is also classified in 3 x 3 overlapping crops with this fraction of its sides, to find a small object.
ZOOM_SIDE = 0.6
ZOOM_MARGIN = 0.15  # a magnified crop must exceed the threshold by this, since nine of them can err
Box = Sequence[float]  # left, top, right and bottom, as fractions of the image's sides
FULL_IMAGE: Box = (0.0, 0.0, 1.0, 1.0)


@dataclass
class _Crop:
    """An area of one frame of an input image, and the gates' result on it. A decoding error has no `pixels`."""

    image_index: int
    pixels: RgbImage | None = None
    area: Box = FULL_IMAGE
    is_magnified: bool = False
    error: str | None = None
    score: float = -math.inf  # the maximum, over gates and scales, of the score minus the threshold
    boxes: dict[str, list[float]] = field(default_factory=dict)  # by concept, relative to the whole image

    def to_image_coordinates(self, box: Box) -> list[float]:
        left, top, right, bottom = self.area
        width, height = right - left, bottom - top
        edges = np.multiply(box, (width, height, width, height)) + np.array([left, top, left, top])
        return list(edges.round(4).tolist())


def _list_crop_areas(image: Image.Image, model_size: tuple[int, int]) -> list[Box]:
    """Return the whole image and, if it is elongated, crops in the model's aspect ratio that overlap by half."""
    model_height, model_width = model_size
    relative_aspect = image.width / image.height * model_height / model_width
    distortion = max(relative_aspect, 1 / relative_aspect)
    areas = [FULL_IMAGE]
    if distortion > MAX_ASPECT_DISTORTION:
        length = max(1 / distortion, 2 / (MAX_CROP_COUNT + 1))
        for start in np.linspace(0, 1 - length, math.ceil(2 / length) - 1).tolist():
            areas.append((start, 0, start + length, 1) if relative_aspect > 1 else (0, start, 1, start + length))
    return areas


def _list_magnified_areas() -> list[Box]:
    starts = np.linspace(0, 1 - ZOOM_SIDE, 3).tolist()
    return [(left, top, left + ZOOM_SIDE, top + ZOOM_SIDE) for top, left in product(starts, starts)]


def _read_crops(sources: Iterable[ImageSource], model_size: tuple[int, int], magnify: bool) -> Iterator[_Crop]:
    magnified_areas = _list_magnified_areas() if magnify else []
    for image_index, source in enumerate(sources):
        try:
            for frame in read_frames(source):
                for area in (*_list_crop_areas(frame, model_size), *magnified_areas):
                    left, top, right, bottom = np.multiply(area, (*frame.size, *frame.size)).tolist()
                    cropped = frame.crop((math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)))
                    yield _Crop(image_index, resize_image(cropped, model_size), area, area in magnified_areas)
        except SacoError as error:
            yield _Crop(image_index, error=str(error))


def _score_batch(model: Model, book: Book, evaluator: PixelEvaluator, crops: Sequence[_Crop]) -> None:
    """Set the `score` and `boxes` of each of `crops`."""
    scores, logit_maps = evaluator.compute_scores(model.backbone, model, [np.asarray(crop.pixels) for crop in crops])
    for crop, excess, crop_logit_maps in zip(crops, scores - book.get_thresholds(), logit_maps, strict=True):
        if crop.is_magnified:
            # Without a pixel gate, a concept was calibrated on whole images only.
            excess = np.where([bool(gate.pixel_gate) for gate in book.get_gates()], excess - ZOOM_MARGIN, -np.inf)
        if np.ptp(np.asarray(crop.pixels), axis=(0, 1)).max() <= MAX_FLAT_RANGE:
            excess = np.minimum(excess, 0)  # a flat colour shows nothing
        crop.score = float(excess.max())
        for entry_index in np.flatnonzero(excess > 0).tolist():
            entry, logit_map = book.entries[entry_index], crop_logit_maps[entry_index]
            region = locate_region(logit_map, (logit_map.shape[0], logit_map.shape[1]), 0)
            box = None if entry.style else compute_bounding_box(region)
            crop.boxes[entry.concept] = crop.to_image_coordinates(box or FULL_IMAGE)


def _score_crops(model: Model, book: Book, crops: Iterable[_Crop]) -> Iterator[_Crop]:
    evaluator = PixelEvaluator(book.get_gates(), model.device)
    for batch in batched(crops, model.compute_batch_size()):
        if decoded_crops := [crop for crop in batch if crop.pixels is not None]:
            _score_batch(model, book, evaluator, decoded_crops)
        yield from batch


def _merge_boxes(first: Box, second: Box) -> list[float]:
    """Return the smallest box that contains both."""
    return [min(first[0], second[0]), min(first[1], second[1]), max(first[2], second[2]), max(first[3], second[3])]


def _merge_crops(crops: Iterable[_Crop]) -> dict[str, Any]:
    """Return the result of one image from all of its crops."""
    score, boxes, error = -math.inf, dict[str, list[float]](), None
    for crop in crops:
        score, error = max(score, crop.score), crop.error or error
        for concept, box in crop.boxes.items():
            boxes[concept] = _merge_boxes(box, boxes.get(concept, box))
    result = {
        "flagged": bool(boxes or error),
        "score": round(score, 4) if math.isfinite(score) else None,
        "concepts": list(boxes),
        "boxes": boxes,
    }
    return result | {"error": error} if error else result


def check_pictures(model: Model, book: Book, pictures: Iterable[ImageSource]) -> Iterator[dict[str, Any]]:
    """Classify existing images with the gates of a book. No image is modified, stored or sent.

    - `model`: the model that `book` was built for.
    - `book`: a calibrated book.
    - `pictures`: file paths or PIL images, of any size.

    It yields one dict per image, in order, with these keys:

    - `flagged`: whether a concept was detected, or the image could not be read.
    - `score`: the highest gate score minus its threshold; above 0 is flagged. None if there is no finite score.
    - `concepts`: the detected concepts.
    - `boxes`: for each of them, the left, top, right and bottom edges, from 0 to 1.
    - `error`: present only if the image could not be read.
    """
    check_book_type(book, "check_pictures")
    book.check_compatibility(model.backbone)
    magnify = any(gate.pixel_gate for gate in book.get_gates())
    scored_crops = _score_crops(model, book, _read_crops(pictures, model.size, magnify))
    for _, crops in groupby(scored_crops, lambda crop: crop.image_index):
        yield _merge_crops(crops)
