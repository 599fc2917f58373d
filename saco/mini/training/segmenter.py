"""Trains a segmenter on augmented scenes and on VAE reconstructions from corrupted tokens."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from scipy.ndimage import binary_dilation
from torch import Tensor
from torch.nn import functional as F

from saco.core.images import from_pixels, to_pixels
from saco.engine.pyramid import Pyramid
from saco.infinity.vae import Vae
from saco.mini.segmentation import OUTPUT_STRIDE, Segmenter
from saco.mini.training import augmentation
from saco.mini.training.augmentation import LabelledImage, Sprites, stack_images
from saco.mini.training.loop import fit_module
from saco.mini.training.networks import build_bit_flipper

BATCH_SIZE, RECONSTRUCTIONS_PER_BATCH = 16, 6
ALIGNED_SCENES_PER_BATCH = 12
MIN_RECONSTRUCTED_SIZE = 44  # the VAEs do not keep smaller objects recognisable
# A reconstructed object whose detail correlates with the original's below the first value is a hard negative. Above
# the second it keeps its label. Between them it is excluded from the loss.
MAX_DESTROYED_CORRELATION, MIN_RECOGNISABLE_CORRELATION = 0.25, 0.5
SHIFTS = tuple(product((-8, -2, 0, 2, 8), repeat=2))  # in pixels; the highest correlation among them counts
IGNORED_LABEL = 255
STYLED_FRACTION = 0.2
OUTPUT_CENTRES = slice(OUTPUT_STRIDE // 2, None, OUTPUT_STRIDE)  # the pixels at which the logits are supervised


@dataclass(frozen=True)
class SegmenterDataset:
    sprites: Sprites
    sample_scene: Callable[[random.Random], LabelledImage]  # from the distribution that the VAE was trained on
    min_object_size: int  # in pixels
    styles: Sequence[Callable[[Image.Image], Image.Image]] = ()  # whole-image filters that objects must be found under


def is_hidden_segmenter_weight(name: str) -> bool:
    """Return whether the `Segmenter` parameter `name` belongs to a hidden layer, which Muon optimises."""
    return name.startswith(("blocks", "coarse", "fine.1"))


def _corrupt_tokens(rng: random.Random, pyramid: Pyramid, latent: Tensor) -> Tensor:
    """Return the features of one image's `latent` after errors like those that removal methods cause."""
    _, token_maps = pyramid.quantize_latent(latent, build_bit_flipper(0.25))
    replaced_fraction, flipped_fraction = (rng.choice((0, rng.uniform(0, limit))) for limit in (0.9, 0.35))
    for index in range(rng.randint(1, 3), len(token_maps)):
        tokens = token_maps[index]
        for shift, axis in product((-1, 1), (1, 2)):
            is_replaced = torch.rand(*tokens.shape[:3], 1) < replaced_fraction / 3
            tokens = torch.where(is_replaced, token_maps[index].roll(shift, axis), tokens)
        token_maps[index] = tokens ^ (torch.rand(tokens.shape) < flipped_fraction)
    return pyramid.compute_features(token_maps)


def _extract_detail(image: Image.Image) -> np.ndarray:
    fine, coarse = (np.asarray(image.filter(ImageFilter.GaussianBlur(radius)), np.float32) for radius in (0.7, 3))
    return fine - coarse


def _label_reconstruction(scene: LabelledImage, reconstruction: Image.Image, is_aligned: bool) -> LabelledImage:
    """Update the labels of `scene` for the objects that `reconstruction` has damaged.

    A VAE moves and resizes objects toward its training distribution. Unless the scene `is_aligned` with that
    distribution, a low correlation does not imply that the object is destroyed.
    """
    labels = np.array(scene.labels)
    original_detail, reconstructed_detail = _extract_detail(scene.image), _extract_detail(reconstruction)
    for label in np.unique(labels[labels > 0]):
        mask = np.asarray(scene.labels) == label
        original = original_detail[mask].ravel()
        shifted = np.stack([np.roll(reconstructed_detail, shift, (0, 1))[mask].ravel() for shift in SHIFTS])
        correlation = (shifted @ original / (np.linalg.norm(shifted, axis=1) * np.linalg.norm(original) + 1)).max()
        if is_aligned and correlation < MAX_DESTROYED_CORRELATION:
            labels[mask] = 0
        elif correlation < MIN_RECOGNISABLE_CORRELATION:
            labels[mask | (binary_dilation(mask, iterations=6) & (labels == 0))] = IGNORED_LABEL
    # A reconstruction is already smeared, so it tolerates half the blur.
    return LabelledImage(reconstruction, Image.fromarray(labels), scene.min_object_size / 2)


@torch.no_grad()
def sample_reconstructions(
    rng: random.Random, dataset: SegmenterDataset, vae: Vae, pyramid: Pyramid
) -> list[LabelledImage]:
    """Return one batch of scenes decoded from corrupted tokens."""
    scenes = [dataset.sample_scene(rng) for _ in range(ALIGNED_SCENES_PER_BATCH)]
    while len(scenes) < BATCH_SIZE:
        backdrop = augmentation.sample_backdrop(rng)
        scenes.append(augmentation.compose_scene(rng, dataset.sprites, backdrop, MIN_RECONSTRUCTED_SIZE, degrade=False))
    originals = [*(scene.image for scene in scenes), augmentation.sample_backdrop(rng)]
    *latents, empty_latent = vae.encode(from_pixels(torch.from_numpy(stack_images(originals)))).split(1)
    for index, latent in enumerate(latents):
        if rng.random() < 0.3:
            latents[index] = latent.lerp(empty_latent, rng.uniform(0.2, 0.55))
        elif rng.random() < 0.3:
            latents[index] = latent.lerp(latents[index - 1], rng.uniform(0, 0.3))
    features = torch.cat([_corrupt_tokens(rng, pyramid, latent) for latent in latents])
    return [
        _label_reconstruction(scenes[index], Image.fromarray(image), index < ALIGNED_SCENES_PER_BATCH)
        for index, image in enumerate(to_pixels(vae.decode(features)).numpy())
    ]


def sample_batch(
    rng: random.Random, dataset: SegmenterDataset, reconstructions: Sequence[LabelledImage]
) -> list[LabelledImage]:
    examples = [
        augmentation.transform_geometry(rng, example) if rng.random() < 0.5 else example
        for example in rng.choices(reconstructions, k=RECONSTRUCTIONS_PER_BATCH)
    ]
    while len(examples) < BATCH_SIZE:
        background = augmentation.sample_background(rng)
        example = augmentation.compose_scene(rng, dataset.sprites, background, dataset.min_object_size)
        if dataset.styles and rng.random() < STYLED_FRACTION:
            example = example._replace(image=rng.choice(dataset.styles)(example.image))
        examples.append(example)
    for index, (image, labels, min_object_size) in enumerate(examples):
        if rng.random() < 0.7:
            image = augmentation.degrade_image(rng, augmentation.transform_colours(rng, image), min_object_size)
            examples[index] = LabelledImage(image, labels, min_object_size)
    return examples


def fit_segmenter(
    segmenter: Segmenter, dataset: SegmenterDataset, vae: Vae, pyramid: Pyramid, step_count: int, checkpoint_path: Path
) -> None:
    """Train `segmenter` in place for `step_count` batches, resuming from `checkpoint_path` if it exists."""
    torch.manual_seed(0)
    segmenter.to(memory_format=torch.channels_last)
    rng = random.Random("reconstructions")
    reconstructions: list[LabelledImage] = []
    while len(reconstructions) < step_count:
        reconstructions += sample_reconstructions(rng, dataset, vae, pyramid)

    def compute_loss(step: int) -> Tensor:
        batch = sample_batch(random.Random(f"augmented {step}"), dataset, reconstructions)
        images = stack_images([example.image for example in batch])
        labels = stack_images([example.labels for example in batch])[:, OUTPUT_CENTRES, OUTPUT_CENTRES]
        logits, _ = segmenter(from_pixels(torch.from_numpy(images)))
        return F.cross_entropy(logits, torch.from_numpy(labels).long(), ignore_index=IGNORED_LABEL)

    fit_module(segmenter, compute_loss, is_hidden_segmenter_weight, step_count, 4e-3, checkpoint_path)
