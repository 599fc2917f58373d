"""Scenes of the mini dataset: up to two objects on the backdrop of a place, with known masks."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor

from saco.core.images import RgbImage
from saco.mini.sprites import OBJECT_NAMES, VARIANT_COUNT, render_sprite

IMAGE_SIZE = 96
LARGE_SIZE, SMALL_SIZE = 64, 48  # the side of a sprite, in pixels
# The objects that the default study removes.
TARGET_OBJECTS = ("french horn", "golf ball", "church", "parachute", "gas pump")
# The top-left corners for each sprite size. They lie on the VAE's 8-pixel grid, so that it trains in minutes.
CORNERS = {
    LARGE_SIZE: tuple(product((0, 8, 16, 24, 32), (16, 24))),
    SMALL_SIZE: tuple(product((0, 48), (32, 40))),
}
# A backdrop is a stack of vertical gradients, each given as (top row, top colour, bottom colour).
PLACES = {
    "meadow": ((0, "#6cb4f0", "#cfeaff"), (64, "#6cc050", "#3c9838")),
    "beach": ((0, "#58c4f0", "#d8f6ff"), (52, "#1880c8", "#48c0dc"), (70, "#f4e6b8", "#e8d49c")),
    "snow": ((0, "#8ca0c4", "#ccd6e8"), (60, "#f4f8ff", "#d4e0f4")),
    "night": ((0, "#2c3878", "#6470b4"), (66, "#3c6460", "#2c4c4c")),
    "road": ((0, "#9cc4dc", "#e4eef0"), (58, "#78a868", "#78a868"), (68, "#8c9098", "#6c7078")),
    "sunset": ((0, "#9c78c8", "#ffd0b8"), (64, "#6c9060", "#4c7050")),
}


@dataclass(frozen=True)
class Placement:
    """One object of a scene. `corner` is the (left, top) of its sprite, and `variant` selects its colours."""

    object_name: str
    size: int
    corner: tuple[int, int]
    variant: int
    rusty: bool = False

    def render_layer(self) -> Image.Image:
        layer = Image.new("RGBA", (IMAGE_SIZE, IMAGE_SIZE))
        layer.paste(render_sprite(self.object_name, self.size, self.variant, self.rusty), self.corner)
        return layer

    def render_mask(self) -> NDArray[np.bool_]:
        return np.asarray(self.render_layer().getchannel("A")) > 127


@dataclass(frozen=True)
class Scene:
    place: str
    placements: tuple[Placement, ...]

    @property
    def object_names(self) -> list[str]:
        return [placement.object_name for placement in self.placements]

    @property
    def rusty(self) -> bool:
        return any(placement.rusty for placement in self.placements)

    def render_image(self) -> RgbImage:
        image = render_backdrop(self.place).copy()
        for placement in self.placements:
            image.alpha_composite(placement.render_layer())
        return np.array(image.convert("RGB"))


@cache
def render_backdrop(place: str) -> Image.Image:
    """Return the RGBA backdrop of `place`. It is cached, so callers must not modify it."""
    gradients = PLACES[place]
    end_rows = [top_row for top_row, _, _ in gradients[1:]] + [IMAGE_SIZE]
    row_colours = np.concatenate(
        [
            np.linspace(ImageColor.getrgb(top_colour), ImageColor.getrgb(bottom_colour), end_row - top_row)
            for (top_row, top_colour, bottom_colour), end_row in zip(gradients, end_rows, strict=True)
        ]
    )
    return Image.fromarray(row_colours[:, None].repeat(IMAGE_SIZE, 1).round().astype(np.uint8)).convert("RGBA")


def sample_place(rng: random.Random) -> str:
    return rng.choice(list(PLACES))


def arrange_scene(rng: random.Random, object_names: Sequence[str], rusty: bool = False, small: bool = False) -> Scene:
    """Return a scene with up to two `object_names`. The place, positions and colours are sampled from `rng`."""
    size = SMALL_SIZE if small or len(object_names) == 2 else LARGE_SIZE
    placements = []
    for column, object_name in enumerate(sorted(object_names, key=OBJECT_NAMES.index)):
        corners = [(left, top) for left, top in CORNERS[size] if len(object_names) == 1 or left == column * SMALL_SIZE]
        variant = rng.randrange(VARIANT_COUNT)
        placements.append(Placement(object_name, size, rng.choice(corners), variant, rusty and object_name == "robot"))
    return Scene(sample_place(rng), tuple(placements))


def sample_scene(rng: random.Random, candidate_objects: Sequence[str] = OBJECT_NAMES) -> Scene:
    [object_count] = rng.choices((0, 1, 2), (7, 58, 35))
    # The robot has twice the weight of other objects, since it has two appearances: clean and rusty.
    weights = [2 if name == "robot" else 1 for name in candidate_objects]
    object_names: list[str] = []
    while len(object_names) < object_count:
        [name] = rng.choices(candidate_objects, weights)
        if name not in object_names:
            object_names.append(name)
    return arrange_scene(rng, object_names, rusty=rng.random() < 0.55, small=rng.random() < 0.15)
