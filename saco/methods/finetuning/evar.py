"""EVAR: a copy of the transformer, fine-tuned away from the concept as in Erased Stable Diffusion."""

import logging
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from saco.engine.backbone import Backbone
from saco.engine.loop import Drawing
from saco.engine.method import Method
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.engine.sampler import Sampler
from saco.infinity.transformer import Transformer
from saco.methods.base import Materials, SettingsTable
from saco.methods.finetuning.tuning import (
    Tuned,
    TuningRecipe,
    compute_weight_changes,
    create_trainable_copy,
    resolve_last_scale,
)
from saco.methods.training import Layers, Training
from saco.safety.screen import check_concept, validate_prompt

log = logging.getLogger(__name__)


class EVAR(Tuned):
    """Generates with a transformer that a study fine-tuned away from a concept. `EVAR.load` opens its file."""

    kind = "file of EVAR weights"
    title = "EVAR"


def select_trainable_parameters(transformer: Transformer, layers: Layers) -> dict[str, nn.Parameter]:
    """Return the parameters of the linear layers by name: all for `layers="a"`, else those outside cross-attention."""
    return {
        f"{module_name}.{parameter_name}": parameter
        for module_name, module in transformer.named_modules()
        if isinstance(module, nn.Linear) and (layers == "a" or ".ca." not in module_name)
        for parameter_name, parameter in module.named_parameters()
    }


def compute_erasure_loss(
    tuned_logits: Tensor, frozen_logits: Tensor, strength: float, token_counts: Sequence[int]
) -> Tensor:
    """Return the mean squared error from the negatively guided logits, with equal weight for each scale.

    `frozen_logits` has three rows: for the trained prompt, for the concept and unconditional. `token_counts` has the
    number of tokens of each scale.
    """
    prompt, concept, unconditional = frozen_logits
    errors = (tuned_logits - (prompt - strength * (concept - unconditional))).square()
    return torch.stack([scale_errors.mean() for scale_errors in errors.split(list(token_counts))]).mean()


def train_evar(backbone: Backbone, sampler: Sampler, concept: str, settings: Training, sensitive: bool = False) -> EVAR:
    """Fine-tune a copy of the transformer. Each step samples an image of `concept` up to a random scale."""
    prompt = settings.erase_from or concept
    sensitive = validate_prompt(prompt, validate_prompt(concept, sensitive))
    check_concept(concept, sensitive)
    last_scale = resolve_last_scale(backbone, settings)
    token_counts = [height * width for height, width in backbone.grids]

    frozen = backbone.transformer
    tuned, autocast = create_trainable_copy(backbone, last_scale)
    parameters = select_trainable_parameters(tuned, settings.layers)
    trainable = [parameter.requires_grad_() for parameter in parameters.values()]
    optimizer = torch.optim.Adam(trainable, settings.learning_rate, fused=True)
    prompt_text, concept_text = backbone.text.encode([prompt, concept])
    with torch.no_grad():
        frozen_conditioning = frozen.compute_conditioning(
            [prompt_text, concept_text, frozen.get_unconditional_text(concept_text)]
        )

    rng = random.Random(settings.seed)
    for step in range(settings.steps):
        scale = rng.randint(1, last_scale)
        with autocast:
            token_maps = []
            if scale > 1:  # the logits up to a scale need only the tokens before it
                student = replace(backbone, transformer=tuned)
                request = GenerationRequest(concept, settings.first_seed + step, sensitive)
                token_maps = Drawing(student, [request], sampler, None, scale - 1).finish().tokens
            inputs = backbone.pyramid.compute_scale_inputs(token_maps)
            tuned_logits = tuned(tuned.compute_conditioning([prompt_text]), backbone.schedule, inputs)[0]
        with torch.no_grad():
            frozen_inputs = [scale_input.expand(3, -1, -1) for scale_input in inputs]
            frozen_logits = frozen(frozen_conditioning, backbone.schedule, frozen_inputs)
        loss = compute_erasure_loss(tuned_logits, frozen_logits, settings.strength, token_counts[:scale])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.info("step %d, scale %d, loss %.5f", step + 1, scale, loss.item())

    return EVAR(compute_weight_changes(parameters, frozen), backbone.identity, concept, settings)


@dataclass(frozen=True)
class EvarRecipe(TuningRecipe):
    name = "evar"
    is_baseline = True
    table = SettingsTable(
        10,
        "EVAR's settings",
        "Adam, batch 1, fp32 weights (bf16 products on a GPU). The paper's learning rate is 1e-05.",
    )

    layers: Layers = "a"
    learning_rate: float | None = None  # overrides the task's

    def training(self, of_task: Training) -> Training:
        learning_rate = of_task.learning_rate if self.learning_rate is None else self.learning_rate
        return replace(of_task, layers=self.layers, learning_rate=learning_rate)

    def learn(self, given: Materials, training: Training, out: Path) -> None:
        model = given.the_model()
        train_evar(model.backbone, model.sampler, given.concept, training, given.sensitive).save(out)

    def trained_values(self, model: Model, training: Training) -> int:
        parameters = select_trainable_parameters(model.backbone.transformer, self.layers)
        return sum(parameter.numel() for parameter in parameters.values())

    def build(self, given: Materials) -> Method:
        return EVAR.load(str(given.weights))

    def table_row(self, training: Training) -> Mapping[str, object]:
        return {
            "layers": {"u": "linear, outside cross-attention", "a": "all linear"}[training.layers],
            "learning_rate": f"{training.learning_rate:g}",
            "steps": training.steps,
            "strength": f"{training.strength:g}",
            "last_scale": training.last_scale or "all",
        }
