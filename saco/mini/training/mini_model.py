"""The mini model's architecture, and its training."""

import random
from pathlib import Path

import torch
from PIL import Image

from saco.engine.specs import ModelSpec
from saco.infinity.schedules import Schedule
from saco.infinity.transformer import TransformerShape
from saco.infinity.vae import Vae, VaeShape
from saco.mini.captions import sample_training_example
from saco.mini.prompts import generate_background_captions, generate_context_templates
from saco.mini.scenes import IMAGE_SIZE, Scene, sample_scene
from saco.mini.segmentation import SEGMENTER_FILE, Segmenter
from saco.mini.sprites import OBJECT_NAMES, VARIANT_COUNT, render_sprite
from saco.mini.training.augmentation import LabelledImage
from saco.mini.training.networks import TrainingRecipe, TrainingSetup, save_weights, train_model
from saco.mini.training.segmenter import SegmenterDataset, fit_segmenter
from saco.prompts.background import BackgroundPrompts

SPEC = ModelSpec(
    name="mini",
    transformer=TransformerShape(width=128, depth=4, heads=4, chunks=1, bits=32, text_channels=512),
    vae=VaeShape(channels=32, widths=(16, 32, 48, 64), blocks=1, groups=4),
    transformer_file="transformer.safetensors",
    vae_file="vae.safetensors",
    schedule=Schedule(tuple((side, side) for side in (1, 2, 4, 6, 8, 12)), rope_grid=(24, 24)),
    text_encoder="google/flan-t5-small",
    detectors=("rust",),
)
SEGMENTER_STEPS = 3000


def _build_background_prompts() -> BackgroundPrompts:
    return BackgroundPrompts(generate_background_captions(2000), generate_context_templates(500))


def _sample_labelled_scene(rng: random.Random) -> LabelledImage:
    scene = sample_scene(rng)
    labels = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))
    for placement in scene.placements:
        labels.paste(OBJECT_NAMES.index(placement.object_name) + 1, mask=Image.fromarray(placement.render_mask()))
    min_size = min((placement.size for placement in scene.placements), default=IMAGE_SIZE)
    return LabelledImage(Image.fromarray(scene.render_image()), labels, min_size)


def build_segmenter_dataset() -> SegmenterDataset:
    variants = range(VARIANT_COUNT)
    sprites = {name: [render_sprite(name, IMAGE_SIZE, variant) for variant in variants] for name in OBJECT_NAMES}
    sprites["robot"] += [render_sprite("robot", IMAGE_SIZE, variant, rusty=True) for variant in variants]
    return SegmenterDataset(sprites, _sample_labelled_scene, min_object_size=22)


def train_segmenter(vae: Vae, step_count: int, checkpoint_path: Path) -> Segmenter:
    torch.manual_seed(0)
    segmenter = Segmenter(len(OBJECT_NAMES))
    fit_segmenter(segmenter, build_segmenter_dataset(), vae, SPEC.pyramid, step_count, checkpoint_path)
    return segmenter


def train(out: Path, checkpoints: Path, recipe: TrainingRecipe, segmenter_steps: int = SEGMENTER_STEPS) -> None:
    """The stage of the rule `train_mini`: write the model to the directory `out`, resuming from `checkpoints`."""
    setup = TrainingSetup(SPEC, sample_scene, sample_training_example, Scene.render_image, _build_background_prompts)
    vae = train_model(setup, recipe, out, checkpoints)
    checkpoint_path = checkpoints / f"segmenter-{recipe.vae_steps}-{segmenter_steps}.pt"
    save_weights(train_segmenter(vae, segmenter_steps, checkpoint_path), out / SEGMENTER_FILE)
