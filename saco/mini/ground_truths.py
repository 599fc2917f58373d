"""The ground truth class of each bundled model, by the model's name."""

from collections.abc import Callable

from saco.mini.truth import GroundTruth, World
from saco.mini.wide.truth import WideGroundTruth

GROUND_TRUTH_CLASSES: dict[str, Callable[[], GroundTruth]] = {"mini": World, "wide": WideGroundTruth}
