"""The code that weight-editing methods share: a trainable copy of the transformer, and the file of weight changes."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from saco.core import stored
from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.engine.backbone import Backbone
from saco.engine.method import Method
from saco.infinity.checkpoints import copy_with_weights
from saco.infinity.transformer import Transformer
from saco.methods.base import Materials, Needs, Recipe
from saco.methods.training import Training
from saco.safety.screen import check_concept

MAX_STORED_ACTIVATIONS = 10**7  # tokens x width x depth; above it the backward pass recomputes activations


def resolve_last_scale(backbone: Backbone, settings: Training) -> int:
    """Return the last scale to train: `settings.last_scale`, or by default the model's last."""
    scale_count = backbone.scale_count
    if settings.last_scale is not None and not 1 <= settings.last_scale <= scale_count:
        raise SacoError(f"The training last_scale must be from 1 to {scale_count}, got {settings.last_scale}.")
    return settings.last_scale or scale_count


def create_trainable_copy(backbone: Backbone, last_scale: int) -> tuple[Transformer, torch.autocast]:
    """Return a copy of the transformer, and an autocast context for matrix products in the model's precision.

    The copy is in fp32, because updates of 1e-5 would be rounded away in bf16.
    """
    frozen = backbone.transformer
    tuned = copy.deepcopy(frozen).float()
    token_count = sum(height * width for height, width in backbone.grids[:last_scale])
    tuned.recompute = token_count * frozen.shape.width * frozen.shape.depth > MAX_STORED_ACTIVATIONS
    return tuned, torch.autocast(frozen.device.type, torch.bfloat16, frozen.dtype == torch.bfloat16, False)


def compute_weight_changes(trained_parameters: Mapping[str, Tensor], frozen: Transformer) -> stored.Arrays:
    """Return each trained parameter minus its original, in fp16, which is exact to 6e-8 for changes of typical size."""
    original = dict(frozen.named_parameters())
    return {
        name: (weight.detach() - original[name]).half().cpu().numpy() for name, weight in trained_parameters.items()
    }


def add_change(weight: Tensor, change: Tensor) -> Tensor:
    """Return `weight + change`.

    A bf16 result is rounded stochastically with a fixed seed, so that changes below its spacing survive on average.
    """
    exact = weight.float() + change.to(weight.device, torch.float32)
    if weight.dtype != torch.bfloat16:
        return exact
    generator = torch.Generator(weight.device).manual_seed(0)
    dither = torch.randint(2**16, exact.shape, generator=generator, device=weight.device, dtype=torch.int32)
    return ((exact.view(torch.int32) + dither) & -(2**16)).view(torch.float32).bfloat16()


class WeightEditingMethod(Method):
    """Generates with the result of `build_transformer`, which is cached for the most recent base transformer."""

    _base_transformer: Transformer | None = None
    _edited_transformer: Transformer

    def build_transformer(self, backbone: Backbone) -> Transformer:
        raise NotImplementedError

    def prepare(self, backbone: Backbone) -> Backbone:
        if self._base_transformer is not backbone.transformer:
            self._edited_transformer = self.build_transformer(backbone)
            self._base_transformer = backbone.transformer
        return replace(backbone, transformer=self._edited_transformer)


class Tuned(WeightEditingMethod):
    """Generates with the weights that a study trained for S-VARE or UCE, stored as changes to the model's weights."""

    kind: ClassVar[str] = "file of tuned weights"
    title: ClassVar[str] = "tuned"

    def __init__(self, changes: stored.Arrays, model: str, concept: str, settings: Training) -> None:
        check_concept(concept)
        if not all(np.isfinite(change).all() for change in changes.values()):
            raise SacoError(
                f"Training of the {self.title} weights diverged at learning_rate={settings.learning_rate:g}. Lower it."
            )
        self.changes, self.model, self.concept, self.settings = changes, model, concept, settings

    def get_removed_concepts(self) -> list[str]:
        return [self.concept]

    def save(self, path: PathLike) -> None:
        training = asdict(self.settings)
        if training["seed"] == 0:
            del training["seed"]  # the file format omits the default seed
        header = {"model": self.model, "concept": self.concept, "training": training}
        stored.write_container(path, self.kind, header, self.changes)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the method with the weights of a file.

        - `path`: a .safetensors file from the results directory that a study names after the method's type.
        """
        header, changes = stored.read_container(path, cls.kind)
        return cls(changes, header["model"], header["concept"], Training(**header["training"]))

    def build_transformer(self, backbone: Backbone) -> Transformer:
        backbone.check_identity(self.model, f"The {self.title} weights file")
        base = backbone.transformer
        base_weights = base.state_dict()
        tuned_weights = {}
        for name, change in self.changes.items():
            if name not in base_weights or base_weights[name].shape != change.shape:
                raise SacoError(
                    f"The {self.title} weights have the key {name} of shape {change.shape}, which the model lacks."
                )
            tuned_weights[name] = add_change(base_weights[name], torch.from_numpy(change))
        tuned = copy_with_weights(base, tuned_weights)

        text = backbone.text.encode([self.settings.erase_from or self.concept])
        base_logits = base(base.compute_conditioning(text), backbone.schedule, [])
        tuned_logits = tuned(tuned.compute_conditioning(text), backbone.schedule, [])
        if torch.equal(base_logits, tuned_logits):
            raise SacoError(f"The {self.title} weights do not change the model's logits, so they erase nothing.")
        return tuned


class TuningRecipe(Recipe):
    """The base of recipes whose weights a study trains."""

    def needs(self) -> Needs:
        return Needs(weights=True)

    def build(self, given: Materials) -> Method:
        return Tuned.load(str(given.weights))
