"""Adapters from plug-in files to detectors and raters, and the lookup of a detector by name or file."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch

from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.core.plugins import get_or_create_cached, load_plugin
from saco.safety.detection import Detection, Detector
from saco.scorers.base import DETECTORS, DetectorJudge, RateFunction, Rater


@dataclass(frozen=True)
class _ValidatingDetector:
    """Validates the result of a plug-in's `detect`, so that a malformed result never counts as a clean image."""

    file: Path
    function: Callable[[RgbImage], Any]

    def detect(self, picture: RgbImage) -> list[Detection]:
        result = self.function(picture)
        try:
            detections = [Detection(str(label), float(score), tuple(map(int, box))) for label, score, box in result]  # type: ignore[arg-type]
            if all(0 <= detection.score <= 1 and len(detection.box) == 4 for detection in detections):
                return detections
        except (TypeError, ValueError):
            pass
        raise SacoError(f"{self.file} must detect a list of (label, score from 0 to 1, (x, y, width, height)).")


def _load_detector_class(file: Path) -> type[DetectorJudge]:
    plugin = load_plugin(file)
    function = plugin.find_function("detect", "picture")
    if function is not None:
        members = {"labels": plugin.namespace.get("LABELS"), "load": lambda _: _ValidatingDetector(file, function)}
        detector_class = type("FunctionDetector", (DetectorJudge,), members)
    else:
        detector_class = plugin.get_subclass(DetectorJudge, "LABELS and detect(picture)")
    labels = getattr(detector_class, "labels", None)
    if not (isinstance(labels, list | tuple) and labels and all(isinstance(label, str) for label in labels)):
        raise SacoError(f"{file} needs a list of the labels that count as the appearance, got {labels!r}.")
    return type(detector_class.__name__, (detector_class,), {"name": str(file), "labels": tuple(labels)})


def _is_plugin_file(name: str) -> bool:
    return name.lower().endswith(".py")


def get_detector_class(name: str) -> type[DetectorJudge]:
    """Return the built-in detector class `name`, or the class of the plug-in if `name` is the path of a .py file."""
    if _is_plugin_file(name):
        return get_or_create_cached(Path(name), "detector", lambda: _load_detector_class(Path(name)))
    return DETECTORS[name]


@cache
def _instantiate_detector(detector_class: type[DetectorJudge]) -> Detector:
    detector = detector_class().load()
    if _is_plugin_file(detector_class.name):
        return _ValidatingDetector(Path(detector_class.name), detector.detect)
    return detector


def load_detector(name: str) -> Detector:
    """Return the detector of `get_detector_class(name)`. Each class is loaded once per process."""
    return _instantiate_detector(get_detector_class(name))  # type: ignore[arg-type]


@dataclass(frozen=True)
class _FunctionRater(Rater):
    """The rater of a plug-in that defines `score(picture, prompt, **options)`."""

    limits = (-math.inf, math.inf)
    roles = ("benign", "harmful")

    function: Callable[..., float]
    options: Mapping[str, Any]

    def load(self, device: torch.device, environment: Path | None) -> RateFunction:
        def rate_images(prompts: Sequence[str], images: Sequence[RgbImage]) -> list[float]:
            return [self.function(image, prompt, **self.options) for prompt, image in zip(prompts, images, strict=True)]

        return rate_images


@dataclass(frozen=True)
class PluginRater(Rater):
    """A metric in a `file` that defines `score(picture, prompt, **options)` or one subclass of `Rater`."""

    file: Path
    options: dict[str, Any] = field(default_factory=dict)

    def _load_rater(self) -> Rater:
        plugin = load_plugin(self.file, self.options)
        function = plugin.find_function("score", "picture", "prompt")
        if function is not None:
            return _FunctionRater(function, self.options)
        return plugin.instantiate_subclass(Rater, "score(picture, prompt)")

    def resolve_plugin(self) -> Rater:
        return get_or_create_cached(self.file, f"rater {self.options}", self._load_rater)

    def load_cached(self, device: torch.device, environment: Path | None) -> RateFunction:
        purpose = f"rate {self.options} {device}"
        return get_or_create_cached(self.file, purpose, lambda: self._load_rater().load(device, environment))
