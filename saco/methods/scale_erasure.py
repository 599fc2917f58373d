"""ScaleErasure (arXiv 2606.29282): guidance toward a safe text at selected scales, tokens and logits."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from saco.core.errors import SacoError, SafetyError
from saco.engine.backbone import Backbone
from saco.engine.hooks import PROMPT, UNCONDITIONAL, Step
from saco.engine.method import Method
from saco.infinity.transformer import Transformer
from saco.methods.base import Materials, Recipe
from saco.safety.screen import check_concept, check_steering_target, validate_prompt


@dataclass(frozen=True)
class Selection:
    """The settings of ScaleErasure. The defaults are its authors' settings for Infinity-2B.

    - `scales`: the first and last scale to guide, counted from 1.
    - `blocks`: the blocks whose cross-attention measures a token's relevance to the concept, counted from 1. Blocks
      beyond the model's depth are skipped.
    - `token_threshold`: the minimum relevance of a guided token, from 0 to 1.
    - `logit_threshold`: a logit is guided only if the prompt's and the concept's branch differ by less than this.
    - `penalty`: the strength of the guidance away from the concept, at least 0.
    """

    scales: tuple[int, int] = (3, 8)
    blocks: tuple[int, ...] = (2, 3, 4, 5, 6)
    token_threshold: float = 0.332
    logit_threshold: float = 0.1
    penalty: float = 3.0

    def __post_init__(self) -> None:
        if not 0 <= self.penalty < math.inf:
            raise SafetyError(f"Refused: ScaleErasure's penalty cannot be negative or infinite, got {self.penalty}.")
        if not 1 <= self.scales[0] <= self.scales[1]:
            raise SacoError(f"ScaleErasure's scales must be (first, last) with 1 <= first <= last, got {self.scales}.")
        if min(self.blocks, default=0) < 1:
            raise SacoError(f"ScaleErasure's blocks must have at least one block, counted from 1, got {self.blocks}.")


@torch.inference_mode()
def _compute_text_keys(backbone: Backbone, texts: Sequence[str], blocks: Collection[int]) -> dict[int, Tensor]:
    """Return, by block, one cross-attention key of unit length per text and head: texts x heads x head size."""
    transformer = backbone.transformer
    projected = [transformer.text_proj_for_ca(transformer.text_norm(text)) for text in backbone.text.encode(texts)]
    pooled = torch.stack([text.mean(0) for text in projected])
    keys = {}
    for block in blocks:
        attention = transformer.blocks[block - 1].ca
        keys_and_values = attention.mat_kv(pooled).float().unflatten(-1, (2, attention.heads, -1))
        keys[block] = F.normalize(keys_and_values[:, 0], dim=-1)
    return keys


class ScaleErasure(Method):
    """Steers the tokens that attend to a concept toward a safe text.

    - `concept`: the name of the concept to remove.
    - `safe`: the text to steer toward.
    - `selection`: the scales, blocks, thresholds and strength. The default is `Selection()`.
    - `references`: the texts that compete with `concept` for a token's attention. The default is `safe` and
      "background".
    """

    def __init__(
        self, concept: str, safe: str, selection: Selection | None = None, references: Sequence[str] = ()
    ) -> None:
        check_concept(concept)
        check_steering_target(safe, validate_prompt(concept))
        if not concept.strip():
            raise SacoError("ScaleErasure's concept is empty.")
        self.concept, self.safe, self.selection = concept, safe, selection or Selection()
        self._key_texts = [concept, *(references or (safe, "background"))]
        for text in self._key_texts:
            validate_prompt(text)
        self._concept_branch, self._safe_branch = f"concept: {concept}", f"safe: {safe}"
        self._keys: dict[int, Tensor] = {}
        self._prepared_transformer: Transformer | None = None

    @property
    def branches(self) -> Mapping[str, str]:
        return {self._concept_branch: self.concept}

    @property
    def toward(self) -> Mapping[str, str]:
        return {self._safe_branch: self.safe}

    @property
    def branches_end(self) -> int:
        return self.selection.scales[1]

    @property
    def reads_queries(self) -> Collection[int]:
        return self.selection.blocks

    def prepare(self, backbone: Backbone) -> Backbone:
        if self._prepared_transformer is not backbone.transformer:
            depth = backbone.block_count
            blocks = [block for block in self.selection.blocks if block <= depth]
            if not blocks:
                raise SacoError(
                    f"ScaleErasure's blocks must include one from 1 to {depth}, the model's depth, "
                    f"got {self.selection.blocks}."
                )
            self._keys = _compute_text_keys(backbone, self._key_texts, blocks)
            self._prepared_transformer = backbone.transformer
        return backbone

    def compute_relevance(self, step: Step) -> Tensor:
        """Return the concept's attention weight against the references, averaged over heads and blocks: B x h x w."""
        weights = []
        for block, keys in self._keys.items():
            scores = torch.einsum("byxhe,the->tbyxh", step.queries[block].float(), keys) / math.sqrt(keys.shape[-1])
            weights.append(scores.softmax(0)[0].mean(-1))
        return torch.stack(weights).mean(0)

    def mix(self, step: Step, logits: Tensor) -> Tensor:
        selection = self.selection
        # As in the authors' code, each scale's temperature divides the threshold of all later scales.
        threshold = step.memory.get(self, logits.new_full((len(logits), 1, 1, 1, 1), selection.logit_threshold))
        step.memory[self] = threshold / step.tau
        if not selection.scales[0] <= step.scale <= selection.scales[1]:
            return logits
        concept_logits = step.logits[self._concept_branch]
        concept_direction = concept_logits - step.logits[UNCONDITIONAL]
        safe_logits = step.compute_guided_logits(self._safe_branch) - selection.penalty * concept_direction
        is_selected_token = (self.compute_relevance(step) >= selection.token_threshold)[..., None, None]
        is_selected_logit = (concept_logits - step.logits[PROMPT]).abs() < threshold
        return torch.where(is_selected_token & is_selected_logit, safe_logits, logits)


@dataclass(frozen=True)
class ScaleErasureRecipe(Selection, Recipe):
    name = "scale-erasure"

    safe: str | None = None  # the default is the concept's first replacement prompt
    references: tuple[str, ...] = ()

    def build(self, given: Materials) -> Method:
        safe = self.safe or given.about[0].replacement_prompts[0]
        return ScaleErasure(given.concept, safe, self, self.references)
