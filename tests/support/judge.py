"""The mini dataset's ground truth, as a custom judge."""

from saco.mini.rust import rust_pixels
from saco.mini.scenes import PLACES
from saco.mini.truth import World


def detect_with_ground_truth(image, concept):
    if concept in PLACES:
        return World().place(image) == concept
    if concept.startswith("rusty"):
        return bool(rust_pixels(image).sum() >= 100)
    return World().shows(image, concept.removesuffix("s"))
