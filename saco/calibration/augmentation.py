"""Edits of calibration's images, in memory, so that a pixel gate does not depend on the token grid or the framing."""

import io
import math
import random

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from saco.core.images import RgbImage

MIN_ZOOM = 0.55
# A positive must stay recognisable. A negative is also magnified as far as the crops of `saco check`.
MAX_POSITIVE_ZOOM, MAX_NEGATIVE_ZOOM = 1.35, 1.8
ROTATION_STD_DEGREES = 12
MAX_EXTRA_SHIFT = 0.08  # of each side, beyond the slack that zooming leaves
ZOOM_PROBABILITY, ROTATION_PROBABILITY, FLAT_FILL_PROBABILITY = 0.7, 0.5, 0.7
JPEG_PROBABILITY, GRAYSCALE_PROBABILITY = 0.3, 0.1
NOISE_STDS = (0, 0, 10, 60)


def _sample_color(rng: random.Random) -> tuple[int, ...]:
    return rng.choice([(255, 255, 255), (0, 0, 0), tuple(rng.randrange(256) for _ in range(3))])


def _sample_affine(rng: random.Random, size: tuple[int, int], max_zoom: float) -> tuple[float, ...]:
    """Return the six coefficients that map an output pixel to its source, for an image of width x height `size`."""
    zoom, angle = 1.0, 0.0
    if rng.random() < ZOOM_PROBABILITY:
        zoom = math.exp(rng.uniform(math.log(MIN_ZOOM), math.log(max_zoom)))
    if rng.random() < ROTATION_PROBABILITY:
        angle = math.radians(rng.gauss(0, ROTATION_STD_DEGREES))
    max_shift = abs(1 - zoom) / 2 + MAX_EXTRA_SHIFT
    x, y = (side * (0.5 + rng.uniform(-max_shift, max_shift)) for side in size)  # where the centre moves to
    cosine, sine = math.cos(angle) / zoom, math.sin(angle) / zoom
    return cosine, sine, size[0] / 2 - cosine * x - sine * y, -sine, cosine, size[1] / 2 + sine * x - cosine * y


def augment_image(
    image: RgbImage, attention: Tensor | None, rng: random.Random, allow_grayscale: bool
) -> tuple[RgbImage, Tensor | None]:
    """Shift, zoom, rotate, frame and compress `image`, and move its h x w `attention` along. A negative has none."""
    source = Image.fromarray(image)
    coefficients = _sample_affine(rng, source.size, MAX_NEGATIVE_ZOOM if attention is None else MAX_POSITIVE_ZOOM)

    def transform(layer: Image.Image) -> Image.Image:
        return layer.transform(source.size, Image.Transform.AFFINE, coefficients, Image.Resampling.BICUBIC)

    if attention is not None and attention.min() == 1:
        fill = source  # a style covers the whole image, so its fill shows it too
    elif rng.random() < FLAT_FILL_PROBABILITY:
        fill = Image.new("RGB", source.size, _sample_color(rng))
    else:
        fill = source.resize(source.size, box=(0, 0, 1, source.height))  # the left edge, extended
    result = Image.alpha_composite(fill.convert("RGBA"), transform(source.convert("RGBA"))).convert("RGB")
    if allow_grayscale and rng.random() < GRAYSCALE_PROBABILITY:
        result = result.convert("L").convert("RGB")
    if rng.random() < JPEG_PROBABILITY:
        buffer = io.BytesIO()
        result.save(buffer, "JPEG", quality=rng.randint(30, 90))
        result = Image.open(buffer)
    if attention is not None:
        pixel_attention = Image.fromarray(attention.numpy()).resize(source.size, Image.Resampling.BILINEAR)
        moved_attention = torch.tensor(np.asarray(transform(pixel_attention)))
        attention = F.adaptive_avg_pool2d(moved_attention[None], (attention.shape[0], attention.shape[1]))[0]
    return np.asarray(result), attention


def render_empty_image(size: tuple[int, int], rng: random.Random) -> RgbImage:
    """Return a flat colour or noise of height x width `size`, which shows no concept."""
    noise = np.random.default_rng(rng.getrandbits(32)).normal(_sample_color(rng), rng.choice(NOISE_STDS), (*size, 3))
    return noise.clip(0, 255).astype(np.uint8)
