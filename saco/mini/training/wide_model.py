"""The wide model's architecture, and its training."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from saco.engine.loading import load
from saco.engine.specs import ModelSpec
from saco.infinity.schedules import Schedule
from saco.infinity.transformer import TransformerShape
from saco.infinity.vae import Vae, VaeShape
from saco.mini.scenes import IMAGE_SIZE
from saco.mini.segmentation import SEGMENTER_FILE, Segmenter
from saco.mini.training.artwork import fetch_artwork
from saco.mini.training.augmentation import LabelledImage
from saco.mini.training.decoder_finetuning import fine_tune_decoder
from saco.mini.training.loop import fit_module
from saco.mini.training.networks import TrainingRecipe, TrainingSetup, build_bit_flipper, save_weights, train_model
from saco.mini.training.segmenter import (
    BATCH_SIZE,
    OUTPUT_CENTRES,
    SegmenterDataset,
    fit_segmenter,
    is_hidden_segmenter_weight,
)
from saco.mini.wide.captions import build_background_prompts, sample_training_example
from saco.mini.wide.objects import OBJECTS, STYLES
from saco.mini.wide.scenes import PAIRED_SIZE_RANGE, Artwork, Scene, apply_style, arrange_scene, sample_scene
from saco.mini.wide.truth import OBJECT_SEGMENTER_FILE, STYLE_CLASSES, StyleSegmenter

SPEC = ModelSpec(
    name="wide",
    transformer=TransformerShape(width=192, depth=4, heads=4, chunks=1, bits=32, text_channels=512),
    vae=VaeShape(channels=32, widths=(16, 32, 48, 64), blocks=1, groups=4),
    transformer_file="transformer.safetensors",
    vae_file="vae.safetensors",
    schedule=Schedule(tuple((side, side) for side in (1, 2, 3, 4, 6, 8, 12)), rope_grid=(24, 24)),
    text_encoder="google/flan-t5-small",
)
RECIPE = TrainingRecipe(
    vae_steps=4000,
    transformer_steps=9000,
    examples=48000,
    vae_flips=0.1,
    transformer_flips=0.2,
    rounds=((7, 12), (5, 48), (6, 24)),
    polish_examples=8000,
    polish_steps=6000,
)
SEGMENTER_STEPS = 2500
MAX_RECONSTRUCTION_COUNT = 3200


def _sample_style_balanced_scene(rng: random.Random) -> Scene:
    """Give half of the scenes a style. That is more than in the dataset, since styled objects are harder to segment."""
    return arrange_scene(rng, sample_scene(rng).object_names, rng.choice((None, *STYLE_CLASSES)))


@torch.no_grad()
def _reconstruct_with_bit_flips(vae: Vae, images: Tensor) -> Tensor:
    pyramid = SPEC.pyramid
    _, token_maps = pyramid.quantize_latent(vae.encode(images), build_bit_flipper(0.25))
    return vae.decode(pyramid.compute_features(token_maps))


def train_style_segmenter(
    setup: TrainingSetup[Scene], artwork: Artwork, vae: Vae, step_count: int, checkpoint_path: Path
) -> StyleSegmenter:
    """Half of each batch is VAE reconstructions with flipped bits, which have the artefacts of generated images."""
    torch.manual_seed(0)
    segmenter = StyleSegmenter()
    segmenter.to(memory_format=torch.channels_last)
    pool_rng = random.Random("reconstructed")
    pool_size = min(MAX_RECONSTRUCTION_COUNT, step_count * BATCH_SIZE)
    pool_scenes = [_sample_style_balanced_scene(pool_rng) for _ in range(pool_size)]
    reconstructions = torch.cat(
        [
            _reconstruct_with_bit_flips(vae, setup.render_batch(pool_scenes[start : start + BATCH_SIZE])).half()
            for start in range(0, pool_size, BATCH_SIZE)
        ]
    )

    def compute_loss(step: int) -> Tensor:
        rng = random.Random(f"segmenter {step}")
        pool_indices = rng.sample(range(pool_size), BATCH_SIZE // 2)
        clean_scenes = [_sample_style_balanced_scene(rng) for _ in range(BATCH_SIZE // 2)]
        scenes = [pool_scenes[index] for index in pool_indices] + clean_scenes
        images = torch.cat([reconstructions[pool_indices].float(), setup.render_batch(clean_scenes)])
        labels = np.stack([scene.render_labels(artwork)[OUTPUT_CENTRES, OUTPUT_CENTRES] for scene in scenes])
        styles = torch.tensor([STYLE_CLASSES.index(scene.style) for scene in scenes])
        with torch.autocast("cpu"):
            label_logits, style_logits = segmenter(images)
        return F.cross_entropy(label_logits, torch.from_numpy(labels)) + 0.1 * F.cross_entropy(style_logits, styles)

    fit_module(segmenter, compute_loss, is_hidden_segmenter_weight, step_count, 4e-3, checkpoint_path)
    return segmenter


def build_segmenter_dataset(artwork: Artwork) -> SegmenterDataset:
    min_object_size = PAIRED_SIZE_RANGE[0]

    def sample_labelled_scene(rng: random.Random) -> LabelledImage:
        scene = sample_scene(rng)
        labels = Image.fromarray(scene.render_labels(artwork).astype(np.uint8))
        return LabelledImage(Image.fromarray(scene.render_image(artwork)), labels, min_object_size)

    sprites = {name: [ImageOps.pad(sprite, (IMAGE_SIZE, IMAGE_SIZE)) for sprite in artwork[name]] for name in OBJECTS}
    styles = [partial(apply_style, style=style) for style in STYLES]
    return SegmenterDataset(sprites, sample_labelled_scene, min_object_size, styles)


def fine_tune_object_segmenter(
    style_segmenter: StyleSegmenter, artwork: Artwork, vae: Vae, step_count: int, checkpoint_path: Path
) -> Segmenter:
    """Train a copy of `style_segmenter`, without its style head, on recoloured objects and on hard negatives."""
    segmenter = Segmenter(len(OBJECTS))
    initial_weights = style_segmenter.state_dict()
    segmenter.load_state_dict({key: initial_weights[key] for key in segmenter.state_dict()})
    fit_segmenter(segmenter, build_segmenter_dataset(artwork), vae, SPEC.pyramid, step_count, checkpoint_path)
    return segmenter


def train(
    out: Path, checkpoints: Path, recipe: TrainingRecipe = RECIPE, segmenter_steps: int = SEGMENTER_STEPS
) -> None:
    """The stage of the rule `train_wide`: write the model to the directory `out`, resuming from `checkpoints`."""
    artwork = fetch_artwork(checkpoints / "artwork")
    render_scene = partial(Scene.render_image, artwork=artwork)
    setup = TrainingSetup(SPEC, sample_scene, sample_training_example, render_scene, build_background_prompts)
    vae = train_model(setup, recipe, out, checkpoints)
    fine_tune_decoder(load(out, device="cpu"), vae, setup, recipe, checkpoints)
    save_weights(vae, out / SPEC.vae_file)

    checkpoint_name = f"segmenter-{recipe.vae_steps}-{recipe.polish_steps}-{segmenter_steps}.pt"
    style_segmenter = train_style_segmenter(setup, artwork, vae, segmenter_steps, checkpoints / checkpoint_name)
    save_weights(style_segmenter, out / SEGMENTER_FILE)
    object_checkpoint = checkpoints / f"object-{checkpoint_name}"
    object_segmenter = fine_tune_object_segmenter(style_segmenter, artwork, vae, segmenter_steps, object_checkpoint)
    save_weights(object_segmenter, out / OBJECT_SEGMENTER_FILE)
