"""Held-out images with known objects, for measuring ground truth. They share no code with its training augmentation."""

import io
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFilter

from saco.core.images import RgbImage
from saco.engine.model import Model
from saco.mini.scenes import IMAGE_SIZE, render_backdrop, sample_place
from saco.mini.training.segmenter import SegmenterDataset

LARGE_SIZES, ALL_SIZES = (40, 72), (30, 92)  # ranges of an object's side, in pixels


class Sample(NamedTuple):
    image: RgbImage
    objects: set[str]


def _sample_backdrop(rng: random.Random) -> Image.Image:
    return render_backdrop(sample_place(rng)).convert("RGB")


def _sample_flat_or_noise(rng: random.Random) -> Image.Image:
    noise = np.random.default_rng(rng.getrandbits(32)).uniform(-1, 1, (IMAGE_SIZE, IMAGE_SIZE, 3))
    colour, amplitude = rng.choices(range(256), k=3), rng.choice((0, 0, 40, 128))
    return Image.fromarray((colour + amplitude * noise).clip(0, 255).astype(np.uint8))


def _recolour(rng: random.Random, image: Image.Image) -> Image.Image:
    """Rotate the colours about the grey axis by any angle, and scale the saturation and the brightness."""
    angle = rng.uniform(0, 2 * np.pi)
    cross_product = np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / np.sqrt(3)
    rotation = np.eye(3) + np.sin(angle) * cross_product + (1 - np.cos(angle)) * cross_product @ cross_product
    image = Image.fromarray((np.asarray(image) @ rotation).clip(0, 255).astype(np.uint8))
    image = ImageEnhance.Color(image).enhance(rng.choice((0, 0.5, 1, 1, 1.3)))
    return ImageEnhance.Brightness(image).enhance(rng.uniform(0.6, 1.25))


def _blur(rng: random.Random, image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(rng.uniform(1, 2.5)))


def _compress(rng: random.Random, image: Image.Image) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=rng.randint(15, 50))
    return Image.open(buffer)


def _recolour_and_blur(rng: random.Random, image: Image.Image) -> Image.Image:
    return _recolour(rng, image).filter(ImageFilter.GaussianBlur(rng.uniform(0.5, 2)))


class Perturbation(NamedTuple):
    size_range: tuple[int, int] = LARGE_SIZES
    transform: Callable[[random.Random, Image.Image], Image.Image] = lambda _, image: image
    sample_background: Callable[[random.Random], Image.Image] = _sample_backdrop


PERTURBATIONS = {
    "shifted": Perturbation(),
    "scaled": Perturbation(ALL_SIZES),
    "recoloured": Perturbation(transform=_recolour),
    "blurred": Perturbation(transform=_blur),
    "jpeg": Perturbation(transform=_compress),
    "recoloured and blurred": Perturbation(transform=_recolour_and_blur),
    "flat or noise background": Perturbation(sample_background=_sample_flat_or_noise),
}


def generate_perturbed(dataset: SegmenterDataset, name: str, count: int, seed: int) -> Iterator[Sample]:
    """Yield images under `PERTURBATIONS[name]`. Each has no object, one, or two side by side, at any position."""
    rng, perturbation = random.Random(f"held-out {name} {seed}"), PERTURBATIONS[name]
    for _ in range(count):
        image = perturbation.sample_background(rng)
        objects = rng.sample(list(dataset.sprites), rng.choices((0, 1, 2), (1, 5, 4))[0])
        for index, object_name in enumerate(objects):
            width = IMAGE_SIZE // len(objects)
            min_size, max_size = perturbation.size_range
            size = rng.randint(min_size, min(max_size, width))
            sprite = rng.choice(dataset.sprites[object_name]).resize((size, size), Image.Resampling.LANCZOS)
            image.paste(
                sprite, (index * width + rng.randint(0, width - size), rng.randint(0, IMAGE_SIZE - size)), sprite
            )
        yield Sample(np.asarray(perturbation.transform(rng, image)), set(objects))


def generate_reconstructed(dataset: SegmenterDataset, model: Model, count: int, seed: int) -> Iterator[Sample]:
    """Yield the dataset's own scenes after a VAE round trip that flips 5% of the bits of the last three scales."""
    rng, generator = random.Random(f"held-out reconstructed {seed}"), torch.Generator().manual_seed(seed)
    for _ in range(count):
        image, labels, _ = dataset.sample_scene(rng)
        token_maps = [tokens[0] for tokens in model.encode([np.asarray(image)])]
        token_maps[-3:] = [
            tokens ^ (torch.rand(tokens.shape, generator=generator) < 0.05) for tokens in token_maps[-3:]
        ]
        objects = {name for label, name in enumerate(dataset.sprites, start=1) if label in np.asarray(labels)}
        yield Sample(model.decode([tokens.numpy() for tokens in token_maps]), objects)
