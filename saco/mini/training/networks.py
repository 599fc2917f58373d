"""Trains a small model on a synthetic dataset: first the VAE, then the transformer on the VAE's tokens."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Generic, TypeVar

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from saco.core.files import write_atomically, write_text
from saco.core.images import RgbImage, from_pixels
from saco.engine.model_files import SPEC_FILE
from saco.engine.specs import ModelSpec
from saco.engine.text_encoder import TextEncoder
from saco.infinity.transformer import Transformer
from saco.infinity.vae import Vae
from saco.mini.training.loop import fit_module
from saco.prompts.background import PROMPTS_FILE, BackgroundPrompts

VAE_BATCH_SIZE, ENCODING_BATCH_SIZE = 8, 64
PROMPT_DROPOUT = 0.1
SceneType = TypeVar("SceneType")


@dataclass(frozen=True)
class TrainingRecipe:
    """The hyperparameters of training. The field names are rule parameters, and therefore cache keys."""

    vae_steps: int = 6000
    transformer_steps: int = 12000
    examples: int = 32000  # the size of the transformer's training set
    compile: bool = True  # needs a C++ compiler
    vae_flips: float = 0.04  # the maximum fraction of bits that are flipped
    transformer_flips: float = 0.12
    # Steps cycle through these pairs of (scale count, batch size). None means all scales. Coarse scales are cheap.
    rounds: tuple[tuple[int | None, int], ...] = ((None, 16),)
    polish_examples: int = 0  # for decoder fine-tuning, which only the wide model has
    polish_steps: int = 0


@dataclass(frozen=True)
class TrainingSetup(Generic[SceneType]):
    """A model's architecture, and the synthetic dataset that it is trained on."""

    spec: ModelSpec
    sample_scene: Callable[[random.Random], SceneType]
    sample_example: Callable[[random.Random], tuple[str, SceneType]]  # a caption and its scene
    render_scene: Callable[[SceneType], RgbImage]
    build_background_prompts: Callable[[], BackgroundPrompts]

    def render_batch(self, scenes: Sequence[SceneType]) -> Tensor:
        """Return the VAE's input for `scenes`: B x 3 x height x width."""
        return from_pixels(torch.from_numpy(np.stack([self.render_scene(scene) for scene in scenes])))


def build_bit_flipper(max_fraction: float) -> Callable[[Tensor], Tensor]:
    """Return a function that flips random bits of a token map, at a rate per image from 0 to `max_fraction`."""
    return lambda bits: bits ^ (torch.rand(bits.shape) < max_fraction * torch.rand(len(bits), 1, 1, 1))


def is_hidden_vae_weight(name: str) -> bool:
    return "block" in name or "sample" in name


def _is_hidden_transformer_weight(name: str) -> bool:
    return name.startswith("block_chunks")


def compute_reconstruction_loss(decoded: Tensor, images: Tensor) -> Tensor:
    return F.l1_loss(decoded, images) + 2 * F.mse_loss(decoded, images)


def train_vae(setup: TrainingSetup[SceneType], recipe: TrainingRecipe, checkpoint_directory: Path) -> Vae:
    torch.manual_seed(0)
    vae, pyramid = Vae(setup.spec.vae), setup.spec.pyramid
    vae.to(memory_format=torch.channels_last)
    encode = torch.compile(vae.encode, disable=not recipe.compile)
    decode = torch.compile(vae.decoder.forward, disable=not recipe.compile)

    def compute_loss(step: int) -> Tensor:
        rng = random.Random(f"vae {step}")
        images = setup.render_batch([setup.sample_scene(rng) for _ in range(VAE_BATCH_SIZE)])
        with torch.autocast("cpu"):
            latent = encode(images)
        _, token_maps = pyramid.quantize_latent(latent.detach(), build_bit_flipper(recipe.vae_flips))
        features = pyramid.compute_features(token_maps)
        straight_through = latent + (features - latent).detach()
        with torch.autocast("cpu"):
            decoded = decode(straight_through.contiguous(memory_format=torch.channels_last)).float()
        return compute_reconstruction_loss(decoded, images) + 0.25 * F.mse_loss(latent, features)

    checkpoint_path = checkpoint_directory / f"vae-{recipe.vae_steps}.pt"
    fit_module(vae, compute_loss, is_hidden_vae_weight, recipe.vae_steps, 3e-3, checkpoint_path)
    return vae


@torch.no_grad()
def _encode_examples(
    setup: TrainingSetup[SceneType], vae: Vae, count: int, cache_path: Path
) -> tuple[list[Tensor], Tensor]:
    """Return the text features and the latents of `count` captioned scenes, sorted by caption length."""
    if not cache_path.exists():
        rng = random.Random("examples")
        examples = sorted((setup.sample_example(rng) for _ in range(count)), key=lambda example: len(example[0]))
        encoder = TextEncoder(setup.spec.text_encoder, torch.device("cpu"))
        text_features: list[Tensor] = []
        latent_batches: list[Tensor] = []
        for start in range(0, count, ENCODING_BATCH_SIZE):
            captions, scenes = zip(*examples[start : start + ENCODING_BATCH_SIZE], strict=True)
            text_features += [features.half() for features in encoder.encode(captions)]
            latent_batches.append(vae.encode(setup.render_batch(scenes)).half())
        token_counts = [len(features) for features in text_features]
        with write_atomically(cache_path) as temporary_path:
            torch.save((torch.cat(text_features), token_counts, torch.cat(latent_batches)), temporary_path)
    concatenated_features, token_counts, latents = torch.load(cache_path, weights_only=True)
    return list(concatenated_features.split(token_counts)), latents


def train_transformer(
    setup: TrainingSetup[SceneType], vae: Vae, recipe: TrainingRecipe, checkpoint_directory: Path
) -> Transformer:
    spec = setup.spec
    data_key = f"{recipe.vae_steps}-{recipe.examples}"
    cache_path = checkpoint_directory / f"examples-{data_key}.pt"
    text_features, latents = _encode_examples(setup, vae, recipe.examples, cache_path)
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # despite its name, this also applies to the CPU
    torch.manual_seed(0)
    transformer = Transformer(spec.transformer)
    nn.init.normal_(transformer.lvl_embed.weight, std=0.1)
    for block in transformer.blocks:
        block.ada_gss.data[:, :, :2] = 0.5  # the gains of both residual branches
        block.compile(disable=not recipe.compile)
    # Tokens of coarse scales have more weight: they are few, but determine the layout.
    token_weights = torch.cat([torch.full((height * width,), 1 / height) for height, width in spec.grids])

    def compute_loss(step: int) -> Tensor:
        rng = random.Random(f"transformer {step}")
        scale_count, batch_size = recipe.rounds[step % len(recipe.rounds)]
        indices = rng.choices(range(len(text_features)), k=batch_size)
        prompts = [
            transformer.get_unconditional_text(features) if rng.random() < PROMPT_DROPOUT else features.float()
            for features in (text_features[index] for index in indices)
        ]
        flip_bits = build_bit_flipper(recipe.transformer_flips)
        target_maps, flipped_maps = spec.pyramid.quantize_latent(latents[indices].float(), flip_bits)
        target_maps = target_maps[:scale_count]
        inputs = spec.pyramid.compute_scale_inputs(flipped_maps[: len(target_maps) - 1])
        # On a CPU, the fused attention kernel is slow to differentiate at this head size.
        with torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
            logits = transformer(transformer.compute_conditioning(prompts), spec.schedule, inputs)
        target_bits = torch.cat([tokens.flatten(1, 2) for tokens in target_maps], 1).float()
        losses = F.binary_cross_entropy_with_logits(logits[..., 1] - logits[..., 0], target_bits, reduction="none")
        weights = token_weights[: target_bits.shape[1]]
        return losses.mean((0, 2)) @ weights / weights.sum()

    step_count = recipe.transformer_steps
    checkpoint_path = checkpoint_directory / f"transformer-{data_key}-{step_count}.pt"
    fit_module(transformer, compute_loss, _is_hidden_transformer_weight, step_count, 3e-3, checkpoint_path)
    return transformer


def save_weights(module: nn.Module, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        save_file({key: value.half().contiguous() for key, value in module.state_dict().items()}, temporary_path)


def train_model(
    setup: TrainingSetup[SceneType], recipe: TrainingRecipe, output_directory: Path, checkpoint_directory: Path
) -> Vae:
    """Write a model directory that `saco.load` reads, and return its VAE. A second call resumes from checkpoints."""
    vae = train_vae(setup, recipe, checkpoint_directory)
    transformer = train_transformer(setup, vae, recipe, checkpoint_directory)
    save_weights(vae, output_directory / setup.spec.vae_file)
    save_weights(transformer, output_directory / setup.spec.transformer_file)
    write_text(output_directory / SPEC_FILE, json.dumps(asdict(setup.spec), indent=1) + "\n")
    background = setup.build_background_prompts()
    prompts = {"captions": background.captions, "contexts": background.contexts}
    write_text(output_directory / PROMPTS_FILE, json.dumps(prompts, indent=0) + "\n")
    return vae
