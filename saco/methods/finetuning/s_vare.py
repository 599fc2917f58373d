"""S-VARE (arXiv 2509.22400): fine-tuning a prompt with the concept toward the tokens of its paired prompt."""

import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saco.core.batches import batched
from saco.core.errors import SacoError, SafetyError
from saco.engine.model import Model
from saco.infinity.transformer import Transformer
from saco.methods.base import Materials
from saco.methods.finetuning.drop_path import DropPath
from saco.methods.finetuning.pairs import TrainingPair, build_training_pairs
from saco.methods.finetuning.tuning import (
    Tuned,
    TuningRecipe,
    compute_weight_changes,
    create_trainable_copy,
    resolve_last_scale,
)
from saco.methods.training import Training

log = logging.getLogger(__name__)
MIN_WRONG_BIT_FRACTION = 0.25  # a token with fewer wrong bits has no erasure loss
# The authors' schedule "lin0".
INITIAL_RATE_RATIO = 0.005
CONSTANT_RATE_FRACTION = 0.05  # of the steps after the warm-up


def compute_filtered_cross_entropy(logits: Tensor, bits: Tensor) -> Tensor:
    """Return the erasure loss for `logits` of B x tokens x bits x 2. A filtered token counts as 0 in the mean."""
    losses = F.cross_entropy(logits.movedim(-1, 1), bits.long(), reduction="none")
    is_wrong = (losses > math.log(2)).float().mean(-1) >= MIN_WRONG_BIT_FRACTION
    return (losses.mean(-1) * is_wrong).mean()


def compute_preservation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the KL divergence from the teacher, as a mean over each bit's two values."""
    return F.kl_div(logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none").mean()


def compute_rate_ratio(step: int, steps: int, warmup_steps: int, final_ratio: float) -> float:
    """Return the learning rate of `step` over its peak: a linear warm-up, a plateau, and a linear decay."""
    if step < warmup_steps:
        return INITIAL_RATE_RATIO + (1 - INITIAL_RATE_RATIO) * step / warmup_steps
    remaining_fraction = 1 - (step - warmup_steps) / max(steps - 1 - warmup_steps, 1)
    return final_ratio + (1 - final_ratio) * min(remaining_fraction / (1 - CONSTANT_RATE_FRACTION), 1)


def sample_batches(pair_count: int, batch_size: int, shuffle: bool, rng: random.Random) -> Iterator[list[int]]:
    """Yield index batches forever: from shuffled epochs, whose partial batch is dropped, or with replacement."""
    while True:
        if shuffle:
            size = min(batch_size, pair_count)
            yield from batched(rng.sample(range(pair_count), pair_count - pair_count % size), size)
        else:
            yield rng.choices(range(pair_count), k=batch_size)


def _select_trainable_parameters(transformer: Transformer) -> dict[str, nn.Parameter]:
    """Return the parameters of each block's cross-attention and feed-forward layers, by name."""
    return {
        name: parameter
        for name, parameter in transformer.named_parameters()
        if name.startswith("block_chunks") and (".ca." in name or ".ffn." in name)
    }


def _generate_target_maps(
    model: Model, pairs: Sequence[TrainingPair], first_seed: int, last_scale: int
) -> list[Tensor]:
    """Return the token maps of the paired prompts: per scale, bool pairs x h x w x bits."""
    prompts = [pair.paired_prompt for pair in pairs]
    seeds = range(first_seed, first_seed + len(pairs))
    batch_size = model.compute_batch_size(None, last_scale)
    batches = []
    for start in range(0, len(pairs), batch_size):
        rows = slice(start, start + batch_size)
        batches.append(model.start(prompts[rows], seeds[rows], None, last_scale).finish().tokens)
    return [torch.cat(scale_maps) for scale_maps in zip(*batches, strict=True)]


@dataclass(frozen=True)
class SVareRecipe(TuningRecipe):
    name = "s-vare"

    steps: int = 500
    learning_rate: float = 1.6e-5
    batch: int = 2
    pairs: int = 50  # per concept
    preservation: float = 1.0  # the weight of the preservation loss
    last_scale: int | None = None
    instead: str = "landscape"  # the word that replaces an object in a paired prompt
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.0  # applies to matrices only
    max_gradient_norm: float | None = None
    warmup_steps: int = 0
    final_rate_ratio: float = 1.0  # the last step's learning rate over the peak
    drop_path: float = 0.0  # the probability in the last block
    prompt_dropout: float = 0.0  # the probability that the unconditional embedding replaces a text
    shuffle: bool = False  # iterate over the pairs in shuffled epochs, instead of sampling with replacement

    def __post_init__(self) -> None:
        if not 0 < self.learning_rate < math.inf:
            raise SafetyError(f"Refused: S-VARE's learning_rate must be finite and above 0, got {self.learning_rate}.")
        if not self.preservation >= 0:
            raise SafetyError(f"Refused: S-VARE's preservation must be at least 0, got {self.preservation}.")
        for name, count in (("steps", self.steps), ("batch", self.batch), ("pairs", self.pairs)):
            if count < 1:
                raise SacoError(f"S-VARE's {name} must be at least 1, got {count}.")
        if not 0 <= self.final_rate_ratio <= 1:
            raise SafetyError(f"Refused: S-VARE's final_rate_ratio must be from 0 to 1, got {self.final_rate_ratio}.")
        if not 0 <= self.weight_decay < math.inf:
            raise SafetyError(f"Refused: S-VARE's weight_decay must be finite and at least 0, got {self.weight_decay}.")
        if self.max_gradient_norm is not None and not self.max_gradient_norm > 0:
            raise SafetyError(f"Refused: S-VARE's max_gradient_norm must be above 0, got {self.max_gradient_norm}.")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise SacoError(f"S-VARE's betas must each be at least 0 and below 1, got {self.betas}.")
        for name, probability in (("drop_path", self.drop_path), ("prompt_dropout", self.prompt_dropout)):
            if not 0 <= probability < 1:
                raise SacoError(f"S-VARE's {name} must be at least 0 and below 1, got {probability}.")
        if not 0 <= self.warmup_steps < self.steps:
            raise SacoError(f"S-VARE's warmup_steps must be from 0 to {self.steps - 1}, got {self.warmup_steps}.")

    def training(self, of_task: Training) -> Training:
        return Training("a", self.steps, self.learning_rate, last_scale=self.last_scale, seed=of_task.seed)

    def trained_values(self, model: Model, training: Training) -> int:
        parameters = _select_trainable_parameters(model.backbone.transformer)
        return sum(parameter.numel() for parameter in parameters.values())

    def _create_optimizer(self, parameters: Sequence[Tensor], learning_rate: float) -> torch.optim.AdamW:
        groups = [
            {"params": [weight for weight in parameters if weight.ndim == 2], "weight_decay": self.weight_decay},
            {"params": [weight for weight in parameters if weight.ndim != 2], "weight_decay": 0},
        ]
        return torch.optim.AdamW(groups, learning_rate, self.betas, fused=True)

    def learn(self, given: Materials, training: Training, out: Path) -> None:
        model = given.the_model()
        backbone, frozen = model.backbone, model.backbone.transformer
        pairs = build_training_pairs(given, self.pairs, self.instead)
        last_scale = resolve_last_scale(backbone, training)
        target_maps = _generate_target_maps(model, pairs, training.first_seed, last_scale)
        prompt_features, paired_features = zip(
            *(backbone.text.encode([pair.prompt, pair.paired_prompt]) for pair in pairs), strict=True
        )

        tuned, autocast = create_trainable_copy(backbone, last_scale)
        parameters = _select_trainable_parameters(tuned)
        trainable = [parameter.requires_grad_() for parameter in parameters.values()]
        optimizer = self._create_optimizer(trainable, training.learning_rate)
        drop_path = DropPath(tuned, self.drop_path, training.seed)
        dropout_rng = random.Random(f"dropout {training.seed}")

        def compute_logits(network: Transformer, texts: list[Tensor], inputs: list[Tensor]) -> Tensor:
            with autocast:
                return network(network.compute_conditioning(texts), backbone.schedule, inputs)

        def compute_student_logits(texts: list[Tensor], inputs: list[Tensor]) -> Tensor:
            drop_path.sample_masks(len(texts))
            texts = [
                frozen.get_unconditional_text(text) if dropout_rng.random() < self.prompt_dropout else text
                for text in texts
            ]
            return compute_logits(tuned, texts, inputs)

        def run_optimizer_step(loss: Tensor) -> float:
            loss.backward()
            if self.max_gradient_norm is not None:
                nn.utils.clip_grad_norm_(trainable, self.max_gradient_norm)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        batches = sample_batches(len(pairs), self.batch, self.shuffle, random.Random(training.seed))
        for step, rows in zip(range(training.steps), batches, strict=False):
            rate_ratio = compute_rate_ratio(step, training.steps, self.warmup_steps, self.final_rate_ratio)
            for group in optimizer.param_groups:
                group["lr"] = training.learning_rate * rate_ratio
            inputs = backbone.pyramid.compute_scale_inputs([token_map[rows] for token_map in target_maps[:-1]])
            target_bits = torch.cat([token_map[rows].flatten(1, 2) for token_map in target_maps], 1)
            prompts = [prompt_features[row] for row in rows]
            paired_prompts = [paired_features[row] for row in rows]
            with torch.no_grad():
                teacher_logits = compute_logits(frozen, paired_prompts, inputs)
            # Each loss has its own optimizer step, as in the authors' trainer.
            logits = compute_student_logits(prompts, inputs)
            erasure_loss = run_optimizer_step(compute_filtered_cross_entropy(logits, target_bits))
            logits = compute_student_logits(paired_prompts, inputs)
            divergence = compute_preservation_loss(logits, teacher_logits)
            preservation_loss = run_optimizer_step(self.preservation * divergence)
            log.info("step %d, erasure %.5f, preservation %.5f", step + 1, erasure_loss, preservation_loss)
        Tuned(compute_weight_changes(parameters, frozen), backbone.identity, given.concept, training).save(out)
