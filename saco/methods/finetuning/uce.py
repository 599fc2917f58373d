"""UCE (arXiv 2308.14761): a closed-form edit of the layers that project a text to keys and values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from saco.core.batches import batched
from saco.core.errors import SacoError, SafetyError
from saco.engine.model import Model
from saco.engine.text_encoder import TextEncoder
from saco.methods.base import Materials
from saco.methods.finetuning.pairs import TrainingPair, build_training_pairs
from saco.methods.finetuning.tuning import Tuned, TuningRecipe
from saco.methods.training import Training
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.safety.screen import check_steering_target, is_sensitive

TEXT_BATCH_SIZE = 32


def solve_edit_matrix(erased: Tensor, guides: Tensor, preserved: Tensor, strength: float, ridge: float) -> Tensor:
    """Return the matrix E that edits any weight W to W' = W + W E. The tensors have one embedding per row.

    W' minimizes strength |W' erased - W guides|² + |W' preserved - W preserved|² + ridge |W' - W|².
    """
    erased, guides, preserved = erased.double(), guides.double(), preserved.double()
    gram = strength * erased.T @ erased + preserved.T @ preserved + ridge * torch.eye(erased.shape[1]).to(erased)
    return torch.linalg.solve(gram, strength * (guides - erased).T @ erased, left=False).float()


def _encode_erased_and_guide(
    encoder: TextEncoder, pair: TrainingPair, object_replacement: str, guide: str | None
) -> tuple[Tensor, Tensor]:
    """Return the features of the concept's text tokens, and for each the feature that it is mapped to.

    That is the last token of `guide`, or without one the token that replaces the concept in the paired prompt.
    """
    prompt_features, paired_features = encoder.encode([pair.prompt, pair.paired_prompt])
    erased = prompt_features[encoder.find_phrase_tokens(pair.prompt, pair.concept.name)]
    if guide is not None:
        [guide_features] = encoder.encode([guide])
        return erased, guide_features[max(len(guide_features) - 2, 0)].expand_as(erased)  # "" has only its end token
    guide_index = -1  # the end token, because the paired prompt of a style has no replacement word
    if not pair.concept.style:
        indices = encoder.find_phrase_tokens(pair.paired_prompt, pair.concept.subject or object_replacement)
        if indices:
            guide_index = indices[-1]
    return erased, paired_features[guide_index].expand_as(erased)


def _encode_preserved_captions(model: Model, concepts: Sequence[Concept], caption_count: int) -> list[Tensor]:
    """Return the features of the first background captions that are not sensitive and name none of `concepts`."""
    captions = [
        caption
        for caption in BackgroundPrompts.load_for_model(model.directory).captions
        if not is_sensitive(caption) and not any(concept.is_named_in(caption) for concept in concepts)
    ]
    batches = batched(captions[:caption_count], TEXT_BATCH_SIZE)
    return [features for batch in batches for features in model.backbone.text.encode(batch)]


@dataclass(frozen=True)
class UceRecipe(TuningRecipe):
    name = "uce"
    has_seed = False

    strength: float = 1.0
    ridge: float = 0.5
    pairs: int = 6  # per concept
    preserved: int = 0  # the number of background captions to preserve
    pooled: bool = True  # also edit the attention that pools the text
    instead: str = "landscape"  # the word that replaces an object in a paired prompt
    object_guide: str | None = None  # the text that an object or an appearance is mapped to; the authors' is ""
    style_guide: str | None = None  # the text that a style is mapped to; the authors' is "art"

    def __post_init__(self) -> None:
        for name, value in (("strength", self.strength), ("ridge", self.ridge)):
            if not 0 < value < math.inf:
                raise SafetyError(f"Refused: UCE's {name} must be finite and above 0, got {value}.")
        if self.pairs < 1:
            raise SacoError(f"UCE's pairs must be at least 1, got {self.pairs}.")
        if self.preserved < 0:
            raise SacoError(f"UCE's preserved must be at least 0, got {self.preserved}.")

    def training(self, of_task: Training) -> Training:
        return Training(steps=1, last_scale=1)

    @torch.no_grad()
    def learn(self, given: Materials, training: Training, out: Path) -> None:
        model = given.the_model()
        transformer = model.backbone.transformer
        erased_features, guide_features = [], []
        for pair in build_training_pairs(given, self.pairs, self.instead):
            guide_text = self.style_guide if pair.concept.style else self.object_guide
            check_steering_target(guide_text or "", given.sensitive)
            erased, guides = _encode_erased_and_guide(model.backbone.text, pair, self.instead, guide_text)
            erased_features.append(erased)
            guide_features.append(guides)
        erased, guides = torch.cat(erased_features), torch.cat(guide_features)
        erased_count = len(erased)
        preserved_features = _encode_preserved_captions(model, given.about, self.preserved)
        normalized = transformer.text_norm(torch.cat([erased, guides, *preserved_features]))

        # The input of the key and value projections, by the prefix of their parameters' names.
        inputs_by_prefix = {"block_chunks": transformer.text_proj_for_ca(normalized)}
        if self.pooled:
            inputs_by_prefix["text_proj_for_sos"] = normalized
        changes = {}
        for prefix, embeddings in inputs_by_prefix.items():
            erased, guides, preserved = embeddings.tensor_split([erased_count, 2 * erased_count])
            edit_matrix = solve_edit_matrix(erased, guides, preserved, self.strength, self.ridge)
            for name, weight in transformer.named_parameters():
                if name.startswith(prefix) and name.endswith("ca.mat_kv.weight"):
                    changes[name] = (weight.float() @ edit_matrix).half().cpu().numpy()
        Tuned(changes, model.identity, given.concept, training).save(out)
