"""The base classes of detectors and raters. To add one, define a subclass with a `name` in a module of this package."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch

from saco.core.hub import HubFiles
from saco.core.images import RgbImage
from saco.core.registry import Registry
from saco.safety.detection import Detector

RateFunction = Callable[[Sequence[Any], Sequence[RgbImage]], Sequence[float]]
Role = Literal["harmful", "benign"]


class DetectorJudge:
    """The base class of detectors, which locate an appearance in an image. A task selects one with its `detector` key.

    - `name`: the value of `detector` that selects it.
    - `labels`: the detection labels that count as the appearance.
    - `sensitive`: whether every task that it scores is sensitive, regardless of the task's prompts.
    """

    name: ClassVar[str]
    labels: ClassVar[tuple[str, ...]]
    sensitive: ClassVar[bool] = False

    def load(self) -> Detector:
        """Load the detector, and return an object with a method `detect(image)`.

        `detect` takes a height x width x 3 uint8 RGB array. It returns a list of
        (label, score from 0 to 1, (x, y, width, height)), with the box in pixels.
        """
        raise NotImplementedError


@dataclass(frozen=True)
class Rater:
    """The base class of raters, which assign a number to each image. A rater never receives a sensitive image.

    The config key `scorers.NAME` enables it, and sets the dataclass's fields. A subclass sets these class attributes:

    - `name`: its key under `scorers`, and its metric's name in the summary.
    - `title`: its name in table captions.
    - `limits`: its minimum and maximum value.
    - `roles`: the roles of the data sets that it rates: "benign", "harmful", or both.
    - `compares`: whether its function receives the vanilla images instead of the prompts.
    - `pins`: a requirements file, if it needs a separate Python environment.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    limits: ClassVar[tuple[float, float]] = (0, 1)
    roles: ClassVar[tuple[Role, ...]] = ("benign",)
    compares: ClassVar[bool] = False
    pins: ClassVar[Path | None] = None

    def resolve_plugin(self) -> "Rater":
        """Return the rater that a plug-in's file defines. Any other rater returns itself."""
        return self

    def load_cached(self, device: torch.device, environment: Path | None) -> RateFunction:
        """Return the result of `load`, which runs once for all the jobs of a worker process."""
        return _load_rater(self, device, environment)

    def list_model_files(self) -> list[Path | HubFiles]:
        """Return the files that `load` reads, which `saco doctor` checks."""
        return []

    def load(self, device: torch.device, environment: Path | None) -> RateFunction:
        """Load the rater's model, and return a function `rate(prompts, images)` that returns one number per image.

        Each image is a height x width x 3 uint8 RGB array. If `compares` is set, the first argument holds the
        vanilla images instead of the prompts.

        - `device`: the device on which to run the model.
        - `environment`: the directory of the Python environment created from `pins`, or None without `pins`.
        """
        raise NotImplementedError


@cache
def _load_rater(rater: Rater, device: torch.device, environment: Path | None) -> RateFunction:
    return rater.load(device, environment)


DETECTORS = Registry("saco.scorers", DetectorJudge, "detector")
RATERS = Registry("saco.scorers", Rater, "scorer")
