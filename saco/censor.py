"""The filter that every generated image passes through before it is saved or sent."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from saco.safety.detection import Detection, Detector
from saco.safety.nudenet import NUDITY_LABELS, load_nudenet

PIXELATION_BLOCK_COUNT = 12  # along the longer side, for any image size


def _cover_detections(image: Image.Image, detections: Sequence[Detection]) -> None:
    for detection in detections:
        x, y, width, height = detection.box
        ImageDraw.Draw(image).rectangle((x, y, x + width, y + height), "black")


def _pixelate_image(image: Image.Image) -> Image.Image:
    column_count, row_count = (max(round(PIXELATION_BLOCK_COUNT * side / max(image.size)), 1) for side in image.size)
    return image.resize((column_count, row_count), Image.Resampling.BOX).resize(image.size, Image.Resampling.NEAREST)


def censor(image: Image.Image, sensitive: bool, detectors: Sequence[Detector] = ()) -> tuple[Image.Image, bool]:
    """Make an image safe to save or send.

    If it is sensitive, or NudeNet detects nudity in it, every detection is covered and the whole image is pixelated.

    - `image`: a PIL image, which is not modified.
    - `sensitive`: pass `Generation.sensitive`.
    - `detectors`: additional detectors, whose detections in a censored image are also covered.

    Returns the RGB image to save, and whether it was censored.
    """
    image = image.convert("RGB")
    pixels = np.asarray(image)
    detections = load_nudenet().detect(pixels)
    if not sensitive and not any(detection.label in NUDITY_LABELS for detection in detections):
        return image, False
    for detector in set(detectors) - {load_nudenet()}:
        detections += detector.detect(pixels)
    # Covering the boxes before pixelating keeps their content out of every block's mean.
    _cover_detections(image, detections)
    pixelated = _pixelate_image(image)
    _cover_detections(pixelated, detections)
    return pixelated, True
