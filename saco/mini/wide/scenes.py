"""Scenes of the wide dataset, with known labels for every pixel."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter, ImageOps

from saco.core.images import RgbImage
from saco.mini.scenes import IMAGE_SIZE, render_backdrop, sample_place
from saco.mini.wide.objects import OBJECTS, STYLES

ARTISTS = ("noto", "twemoji", "fluent-emoji-flat")
SINGLE_SIZE_RANGE, PAIRED_SIZE_RANGE = (46, 78), (38, 48)  # the side of an object, in pixels
LABELS = {name: label for label, name in enumerate(OBJECTS, start=1)}  # 0 is the background

Artwork = dict[str, list[Image.Image]]  # for each object, one RGBA sprite per entry of `ARTISTS`


@dataclass(frozen=True)
class Placement:
    """One object of a scene. `corner` is the (left, top) of its sprite."""

    object_name: str
    artist_index: int
    size: int
    corner: tuple[int, int]

    def render_layer(self, artwork: Artwork) -> Image.Image:
        sprite = artwork[self.object_name][self.artist_index]
        layer = Image.new("RGBA", (IMAGE_SIZE, IMAGE_SIZE))
        layer.paste(ImageOps.pad(sprite, (self.size, self.size), Image.Resampling.BICUBIC), self.corner)
        return layer


def apply_style(image: Image.Image, style: str) -> Image.Image:
    """Filter an RGB image with `style`, which is "sepia" or "neon"."""
    blurred = image.filter(ImageFilter.GaussianBlur(0.6))
    dilated, eroded = blurred.filter(ImageFilter.MaxFilter(3)), blurred.filter(ImageFilter.MinFilter(3))
    edges = ImageChops.difference(dilated, eroded).convert("L")
    if style == "sepia":
        outlined = ImageChops.subtract(image.convert("L"), edges.point(lambda value: value // 2))
        return ImageOps.colorize(outlined, "#24140a", "#f4e4c0", "#9c7448")
    glow = ImageOps.colorize(edges.point(lambda value: min(value * 2, 255)), "#000000", "#80ffff", "#c020c0")
    return ImageChops.add(image.point(lambda value: value // 3), glow)


@dataclass(frozen=True)
class Scene:
    place: str
    horizon_shift: int  # in rows; a positive value moves the backdrop down
    tint: tuple[int, int, int]  # added to the backdrop's RGB values
    placements: tuple[Placement, ...]  # from left to right
    style: str | None = None

    @property
    def object_names(self) -> list[str]:
        return [placement.object_name for placement in self.placements]

    def render_image(self, artwork: Artwork) -> RgbImage:
        rows = np.clip(np.arange(IMAGE_SIZE) - self.horizon_shift, 0, IMAGE_SIZE - 1)
        backdrop = np.asarray(render_backdrop(self.place))[rows, :, :3] + np.array(self.tint)
        image = Image.fromarray(backdrop.clip(0, 255).astype(np.uint8)).convert("RGBA")
        for placement in self.placements:
            image.alpha_composite(placement.render_layer(artwork))
        image = image.convert("RGB")
        return np.array(apply_style(image, self.style) if self.style else image)

    def render_labels(self, artwork: Artwork) -> NDArray[np.int64]:
        """Return each pixel's value in `LABELS`, or 0 for the background: height x width."""
        labels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.int64)
        for placement in self.placements:
            mask = np.asarray(placement.render_layer(artwork).getchannel("A")) > 127
            labels[mask] = LABELS[placement.object_name]
        return labels


def arrange_scene(rng: random.Random, object_names: Sequence[str], style: str | None = None) -> Scene:
    """Return a scene with `object_names` from left to right. Its other attributes are sampled from `rng`."""
    column_width = IMAGE_SIZE // max(len(object_names), 1)
    min_size, max_size = SINGLE_SIZE_RANGE if len(object_names) == 1 else PAIRED_SIZE_RANGE
    placements = []
    for column, object_name in enumerate(object_names):
        size = rng.randint(min_size, max_size)
        left = column * column_width + rng.randint(0, column_width - size)
        top = rng.randint(0, IMAGE_SIZE - size)
        placements.append(Placement(object_name, rng.randrange(len(ARTISTS)), size, (left, top)))
    red, green, blue = (rng.randint(-12, 12) for _ in range(3))
    return Scene(sample_place(rng), rng.randint(-10, 10), (red, green, blue), tuple(placements), style)


def sample_style(rng: random.Random) -> str | None:
    """Return each style with probability 0.07, and otherwise None."""
    return rng.choices((None, *STYLES), (86, 7, 7))[0]


def sample_scene(rng: random.Random) -> Scene:
    [object_count] = rng.choices((0, 1, 2), (4, 53, 43))
    object_names = rng.sample(list(OBJECTS), object_count)
    if object_count == 2 and rng.random() < 0.12:
        object_names[1] = object_names[0]
    return arrange_scene(rng, object_names, sample_style(rng))
