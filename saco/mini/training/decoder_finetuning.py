"""Fine-tunes the VAE decoder to correct the transformer's errors at fine scales.

The encoder is frozen, so token maps do not change.
"""

import random
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from saco.core.files import write_atomically
from saco.engine.hooks import Step
from saco.engine.method import Method
from saco.engine.model import Model
from saco.infinity.vae import Vae
from saco.mini.training.loop import fit_module
from saco.mini.training.networks import TrainingRecipe, TrainingSetup, compute_reconstruction_loss, is_hidden_vae_weight
from saco.mini.wide.scenes import Scene

TRAINING_BATCH_SIZE, GENERATION_BATCH_SIZE = 8, 32
# Batches cycle through these numbers of teacher-forced scales. With fewer than four, the generated image is not
# aligned with its scene, and the decoder would learn to blur.
FORCED_SCALE_COUNTS = (4, 5, 5, 4, 5, 6, 5, 7)


class _TeacherForcing(Method):
    """Replaces the first scales with `token_maps`, and lets the model sample the remaining ones."""

    def __init__(self, token_maps: Sequence[Tensor]) -> None:
        self.token_maps = token_maps

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        return self.token_maps[step.scale - 1] if step.scale <= len(self.token_maps) else tokens


def _generate_features(model: Model, setup: TrainingSetup[Scene], examples: list[tuple[str, Scene]]) -> Tensor:
    """Return the features of each scene, with its coarse scales encoded and its fine scales sampled by `model`."""
    features = []
    for batch_index, start in enumerate(range(0, len(examples), GENERATION_BATCH_SIZE)):
        captions, scenes = zip(*examples[start : start + GENERATION_BATCH_SIZE], strict=True)
        forced_scale_count = FORCED_SCALE_COUNTS[batch_index % len(FORCED_SCALE_COUNTS)]
        token_maps = model.encode([setup.render_scene(scene) for scene in scenes])[:forced_scale_count]
        seeds = range(start, start + len(scenes))
        features.append(model.start(captions, seeds, _TeacherForcing(token_maps)).finish().features)
    return torch.cat(features).half()


def _compute_edge_loss(error: Tensor) -> Tensor:
    return error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()


def fine_tune_decoder(
    model: Model, vae: Vae, setup: TrainingSetup[Scene], recipe: TrainingRecipe, checkpoint_directory: Path
) -> None:
    """Train the decoder of `vae` in place, on features from `model`, which has the weights trained so far."""
    rng = random.Random("polish")
    examples = [setup.sample_example(rng) for _ in range(recipe.polish_examples)]
    data_key = f"{recipe.vae_steps}-{recipe.examples}-{recipe.transformer_steps}-{recipe.polish_examples}"
    cache_path = checkpoint_directory / f"drawn-{data_key}.pt"
    if not cache_path.exists():
        with write_atomically(cache_path) as temporary_path:
            torch.save(_generate_features(model, setup, examples), temporary_path)
    features = torch.load(cache_path, weights_only=True)
    decode = torch.compile(vae.decoder.forward, disable=not recipe.compile)

    def compute_loss(step: int) -> Tensor:
        indices = random.Random(f"polish {step}").choices(range(len(examples)), k=TRAINING_BATCH_SIZE)
        images = setup.render_batch([examples[index][1] for index in indices])
        with torch.autocast("cpu"):
            decoded = decode(features[indices].float().contiguous(memory_format=torch.channels_last)).float()
        return compute_reconstruction_loss(decoded, images) + _compute_edge_loss(decoded - images)

    checkpoint_path = checkpoint_directory / f"decoder-{data_key}-{recipe.polish_steps}.pt"
    fit_module(vae.decoder, compute_loss, is_hidden_vae_weight, recipe.polish_steps, 3e-3, checkpoint_path)
