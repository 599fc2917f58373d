"""Labelled training images for the segmenter: objects at any position, size, colour and blur, with hard negatives."""

import io
import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageDraw, ImageEnhance, ImageFilter, ImageOps

from saco.mini.scenes import IMAGE_SIZE, render_backdrop, sample_place

Sprites = Mapping[str, Sequence[Image.Image]]  # RGBA variants per object; the key order gives labels 1, 2, ...
MIN_SIZE_PER_BLUR_RADIUS = 14  # an object stays recognisable up to a Gaussian radius of its size divided by this
MAX_SIZE_BY_LAYER_COUNT = {1: 104, 2: 62, 3: 50}  # in pixels
MAX_PLACEMENT_ATTEMPTS = 12


class LabelledImage(NamedTuple):
    image: Image.Image  # mode RGB
    labels: Image.Image  # mode L; 0 is the background
    min_object_size: float  # in pixels; limits the blur radius


def rotate_hue(image: Image.Image, turns: float) -> Image.Image:
    """Rotate the hue of an RGB image by a fraction `turns` of the colour wheel."""
    hue, saturation, value = image.convert("HSV").split()
    rotated = Image.fromarray(np.asarray(hue) + np.uint8(round(turns * 256) % 256))
    return Image.merge("HSV", (rotated, saturation, value)).convert("RGB")


def compress_jpeg(image: Image.Image, quality: int) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer).convert("RGB")


def _create_generator(rng: random.Random) -> np.random.Generator:
    return np.random.default_rng(rng.getrandbits(64))


def _sample_colour(rng: random.Random) -> tuple[int, int, int]:
    if rng.random() < 0.4:
        level = rng.choice((0, 255, rng.randrange(256)))
        return level, level, level
    return rng.randrange(256), rng.randrange(256), rng.randrange(256)


def _sample_noise(rng: random.Random, resolution: int, size: int, channel_count: int = 3) -> Image.Image:
    """Return uniform noise of `resolution` values a side, interpolated to `size` pixels."""
    values = _create_generator(rng).integers(0, 256, (resolution, resolution, channel_count), np.uint8)
    return Image.fromarray(values.squeeze()).resize((size, size), Image.Resampling.BICUBIC)


def sample_backdrop(rng: random.Random) -> Image.Image:
    """Return one of the dataset's backdrops, with a random horizon."""
    rows = np.clip(np.arange(IMAGE_SIZE) - rng.randint(-16, 16), 0, IMAGE_SIZE - 1)
    return Image.fromarray(np.asarray(render_backdrop(sample_place(rng)))[rows, :, :3])


def sample_background(rng: random.Random) -> Image.Image:
    """Return a backdrop, a flat colour or noise."""
    background_type = rng.choices(("backdrop", "flat", "noise"), (70, 15, 15))[0]
    if background_type == "backdrop":
        return sample_backdrop(rng)
    flat = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE), _sample_colour(rng))
    if background_type == "flat":
        return flat
    return Image.blend(
        flat, _sample_noise(rng, rng.choice((2, 4, 8, 16, 32, IMAGE_SIZE, IMAGE_SIZE)), IMAGE_SIZE), rng.random() ** 0.7
    )


def _sample_hard_negative(rng: random.Random, sprite: Image.Image, size: int) -> Image.Image:
    """Return an RGBA layer with the colours of `sprite` but not its structure: a smear, or flat geometric shapes."""
    pixels = np.asarray(sprite.resize((16, 16), Image.Resampling.NEAREST)).reshape(-1, 4)
    is_opaque = pixels[:, 3] >= pixels[:, 3].max() // 2
    palette = pixels[is_opaque, :3]
    generator = _create_generator(rng)
    layer = Image.new("RGBA", (size, size))
    canvas = ImageDraw.Draw(layer)
    for _ in range(rng.randint(1, 4)):
        left, top = generator.uniform(0.05, 0.4, 2) * size
        right, bottom = generator.uniform(0.6, 0.95, 2) * size
        draw_shape = rng.choice((canvas.ellipse, canvas.ellipse, canvas.rectangle))
        draw_shape((left, top, right, bottom), tuple(generator.choice(palette).tolist()))
    if rng.random() < 0.25:
        return layer
    resolution = rng.randint(2, 10)
    smear = Image.fromarray(generator.choice(palette, (resolution, resolution)))
    smear = smear.resize((size, size), Image.Resampling.BICUBIC)
    alpha = ImageChops.add(_sample_noise(rng, rng.randint(3, 8), size, 1), layer.getchannel("A"), offset=-150)
    alpha = ImageChops.multiply(ImageChops.add(alpha, alpha), layer.getchannel("A"))
    smear.putalpha(alpha.filter(ImageFilter.BoxBlur(rng.uniform(0, 3))))
    return smear


def _distort_sprite(rng: random.Random, sprite: Image.Image, size: int) -> Image.Image:
    stretch = math.exp(rng.gauss(0, 0.06))
    layer = sprite.resize((round(size * stretch), round(size / stretch)), Image.Resampling.BILINEAR)
    if rng.random() < 0.25:
        layer = ImageOps.mirror(layer)
    if rng.random() < 0.25:
        layer = layer.rotate(rng.gauss(0, 12), Image.Resampling.BILINEAR, expand=True)
    return layer


def _degrade_sprite(rng: random.Random, layer: Image.Image, size: int) -> Image.Image:
    """Recolour, blur, fade or partly erase an RGBA layer, independently of the background."""
    alpha = layer.getchannel("A")
    if rng.random() < 0.25:
        layer = rotate_hue(layer.convert("RGB"), rng.random())
        layer = ImageChops.multiply(layer, Image.new("RGB", layer.size, tuple(rng.choices(range(130, 256), k=3))))
    if rng.random() < 0.15:
        alpha = ImageEnhance.Brightness(alpha).enhance(rng.uniform(0.4, 0.9))
    elif rng.random() < 0.25:
        width, height = layer.size
        left, top = rng.uniform(-0.2, 0.8) * width, rng.uniform(-0.2, 0.8) * height
        ImageDraw.Draw(alpha).ellipse((left, top, left + 0.45 * width, top + 0.45 * height), rng.randrange(100))
    layer.putalpha(alpha)
    if rng.random() < 0.1:
        blur = ImageFilter.GaussianBlur(rng.uniform(0, size / 24))
        layer = layer.convert("RGBa").filter(blur).convert("RGBA")
    return layer


def compose_scene(
    rng: random.Random, sprites: Sprites, background: Image.Image, min_size: int, degrade: bool = True
) -> LabelledImage:
    """Paste up to three objects or hard negatives of `min_size` pixels or more. They overlap by a fifth at most."""
    image = background.copy()
    labels = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    occupied = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    min_object_size = float(IMAGE_SIZE)
    variants = list(sprites.values())
    layer_count = rng.choices((0, 1, 2, 3), (4, 30, 46, 20))[0]
    for _ in range(layer_count):
        label = rng.randint(1, len(variants))
        sprite = rng.choice(variants[label - 1])
        size = rng.randint(min_size, MAX_SIZE_BY_LAYER_COUNT[layer_count])
        if rng.random() < 0.2:
            label, layer = 0, _sample_hard_negative(rng, sprite, size)
        else:
            layer = _distort_sprite(rng, sprite, size)
        mask = Image.fromarray(np.asarray(layer.getchannel("A")) > 127)
        for _ in range(MAX_PLACEMENT_ATTEMPTS):
            left, top = (round(rng.uniform(-0.12 * extent, IMAGE_SIZE - 0.88 * extent)) for extent in layer.size)
            covered = np.asarray(occupied.crop((left, top, left + layer.width, top + layer.height)))[np.asarray(mask)]
            if np.count_nonzero(covered) <= 0.2 * min(len(covered), int(np.asarray(occupied).sum())):
                layer = _degrade_sprite(rng, layer, size) if degrade else layer
                image.paste(layer, (left, top), layer)
                labels.paste(label, (left, top), mask)
                occupied.paste(1, (left, top), mask)
                min_object_size = min(min_object_size, size if label else IMAGE_SIZE)
                break
    return LabelledImage(image, labels, min_object_size)


def transform_geometry(rng: random.Random, example: LabelledImage) -> LabelledImage:
    """Shift and scale the whole image. The uncovered border is black, a flat colour or a backdrop."""
    scale = math.exp(rng.uniform(-0.35, 0.25))
    left, top = (IMAGE_SIZE / 2 * (1 - 1 / scale) + rng.uniform(-9, 9) for _ in range(2))
    matrix, size = (1 / scale, 0, left, 0, 1 / scale, top), (IMAGE_SIZE, IMAGE_SIZE)
    layer = example.image.convert("RGBA").transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    image = sample_background(rng)
    image.paste(layer, mask=layer)
    labels = example.labels.transform(size, Image.Transform.AFFINE, matrix)
    return LabelledImage(image, labels, example.min_object_size * scale)


def transform_colours(rng: random.Random, image: Image.Image) -> Image.Image:
    if rng.random() < 0.4:
        image = rotate_hue(image, rng.random())
    if rng.random() < 0.3:
        image = ImageEnhance.Color(image).enhance(max(rng.uniform(-0.5, 1.8), 0))
    pixels: NDArray[np.floating] = np.asarray(image, np.float32)
    if rng.random() < 0.1:
        pixels = pixels[..., rng.sample(range(3), 3)]
    if rng.random() < 0.25:
        pixels = (pixels - 128) * rng.uniform(0.4, 1.4) + 128 + rng.uniform(-40, 40)
    if rng.random() < 0.4:
        pixels = pixels * rng.uniform(0.4, 1.45) * _create_generator(rng).uniform(0.85, 1.15, 3).astype(np.float32)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def degrade_image(rng: random.Random, image: Image.Image, min_object_size: float) -> Image.Image:
    """Blur or downsample, add noise, and compress, each with some probability."""
    max_radius = min(min_object_size / MIN_SIZE_PER_BLUR_RADIUS, 4.5)
    if rng.random() < 0.4:
        image = image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, max_radius)))
    elif rng.random() < 0.15:
        side = round(IMAGE_SIZE / rng.uniform(1, 1 + max_radius))
        upsampling = rng.choice((Image.Resampling.NEAREST, Image.Resampling.BILINEAR))
        image = image.resize((side, side), Image.Resampling.BILINEAR).resize((IMAGE_SIZE, IMAGE_SIZE), upsampling)
    if rng.random() < 0.15:
        noise = _create_generator(rng).standard_normal((IMAGE_SIZE, IMAGE_SIZE, 3), np.float32) * rng.uniform(0, 30)
        image = Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))
    return compress_jpeg(image, rng.randint(10, 80)) if rng.random() < 0.12 else image


def stack_images(images: Sequence[Image.Image]) -> NDArray[np.uint8]:
    return np.stack([np.asarray(image) for image in images])
