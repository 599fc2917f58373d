"""The sampling loop, which every method and every stage uses."""

import copy
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saco.core.devices import copy_to_device
from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.engine.backbone import Backbone
from saco.engine.generation import Generation
from saco.engine.hooks import (
    PROMPT,
    UNCONDITIONAL,
    HiddenStateKey,
    HiddenStates,
    Hooks,
    JoinedHooks,
    Step,
    check_hook_output,
    has_ungated_sensitive_entry,
)
from saco.engine.request import GenerationRequest, check_seed_count
from saco.engine.sampler import Sampler, generate_uniform_noise
from saco.engine.state_editing import build_state_editors
from saco.engine.teacher_forcing import (
    check_hidden_state_keys,
    read_hidden_states,
    split_hidden_states,
)
from saco.infinity.kv_cache import KeyValueCache
from saco.infinity.text_attention import AttentionCapture, AttentionKind
from saco.infinity.transformer import HiddenStateCapture
from saco.safety.screen import check_concept, check_steering_target


@dataclass(frozen=True)
class SteeringBranches:
    """Branches that a method steers toward. Unlike `Method.toward`, each has its own text for every image.

    - `texts`: by branch name, one text per image of the batch.
    - `last_scale`: the last scale at which these branches run.
    """

    texts: Mapping[str, Sequence[str]]
    last_scale: int


class ImageCodec(Protocol):
    """Converts between token maps and pixels, as `Model` does."""

    def decode(self, tokens: Sequence[NDArray[np.bool_]]) -> RgbImage: ...

    def encode(self, images: Sequence[RgbImage]) -> list[Tensor]: ...


class Drawing:
    """The state of a batch of B images that is sampled scale by scale, from coarse to fine.

    - `prompts`, `seeds`: one per image. The prompts are those that the method's `rewrite` returned.
    - `tokens`: the token map of each scale sampled so far, bool B x h x w x bits.
    """

    @torch.inference_mode()
    def __init__(
        self,
        backbone: Backbone,
        requests: Sequence[GenerationRequest],
        sampler: Sampler,
        hooks: Hooks | None = None,
        last_scale: int | None = None,
        steering_branches: SteeringBranches | None = None,
        *,
        codec: ImageCodec | None = None,
        is_rewritten: bool = False,
    ) -> None:
        """Every way of sampling constructs a `Drawing`, so the safety checks on a method's texts run here."""
        self._codec = codec
        self.hooks = hooks or Hooks()
        self.backbone = self.hooks.prepare(backbone)
        self.untuned_backbone = backbone  # as loaded, even if `prepare` returns other weights
        self.sampler = sampler
        self._initial_hooks = self.hooks  # without the extra hooks of a restart

        self.requests = list(requests if is_rewritten else map(self._rewrite_request, requests))
        if any(request.sensitive for request in self.requests):
            for concept in self.hooks.get_removed_concepts():
                check_concept(concept, sensitive=True)
        self._is_sensitive_by_prompt: dict[str, bool] = {}
        for request in (*requests, *self.requests):
            if not self._is_sensitive_by_prompt.get(request.prompt):
                self._is_sensitive_by_prompt[request.prompt] = request.sensitive

        scale_count = backbone.scale_count
        self.last_scale = scale_count if last_scale is None else last_scale
        if not 1 <= self.last_scale <= scale_count:
            raise SacoError(f"last_scale must be from 1 to {scale_count} for this model, got {self.last_scale}.")
        self._scale_settings = sampler.get_scale_settings(scale_count)

        self.tokens: list[Tensor] = []
        self.replaced: list[Tensor] = []
        self.stuck: list[list[int]] = [[] for _ in requests]
        self.features = torch.zeros(())
        self._memory: dict[Hashable, Any] = {}
        self._set_up_branches(steering_branches or SteeringBranches({}, 0))
        self._cache: KeyValueCache | None = self.backbone.transformer.create_cache(
            len(self._branches) * len(self.requests), self.backbone.grids[: self.last_scale]
        )
        self._has_finite_logits: list[Tensor] = []  # by scale; reading one waits for the device

    @property
    def prompts(self) -> list[str]:
        return [request.prompt for request in self.requests]

    @property
    def seeds(self) -> list[int]:
        return [request.seed for request in self.requests]

    def get_codec(self) -> ImageCodec:
        """Return the codec of the model that started this batch."""
        if self._codec is None:
            raise SacoError("This Drawing cannot decode images, because it was not started by a Model.")
        return self._codec

    def _rewrite_request(self, request: GenerationRequest) -> GenerationRequest:
        return request.with_prompt(self.hooks.rewrite(request.prompt))

    def _set_up_branches(self, steering_branches: SteeringBranches) -> None:
        """Order the branches and compute their conditioning. The transformer's batch has B rows per branch."""
        scale_count = self.untuned_backbone.scale_count
        self._method_last_scale = self.hooks.branches_end or scale_count
        self._last_scale_by_branch = {
            **dict.fromkeys([*self.hooks.branches, *self.hooks.toward], self._method_last_scale),
            **dict.fromkeys(steering_branches.texts, steering_branches.last_scale),
            **dict.fromkeys([PROMPT, UNCONDITIONAL], scale_count),
        }
        features_by_branch = self._encode_branch_texts(steering_branches)
        # The branches that end first come last, so dropping one truncates the batch. The captures of attention and
        # hidden states rely on the prompt and unconditional branches coming first, which the stable sort preserves.
        self._branches = sorted(
            features_by_branch, key=lambda name: min(self._last_scale_by_branch[name], scale_count), reverse=True
        )
        text_features = [features for name in self._branches for features in features_by_branch[name]]
        self._conditioning = self.backbone.transformer.compute_conditioning(text_features)

    def _encode_branch_texts(self, steering_branches: SteeringBranches) -> dict[str, list[Tensor]]:
        """Screen the texts of the method's branches. Return each branch's text features, one tensor per image."""
        hooks, encoder, transformer = self.hooks, self.backbone.text, self.backbone.transformer
        image_count = len(self.requests)
        features_by_branch = {PROMPT: encoder.encode(self.prompts)}

        uses_guidance = any(settings.cfg != 1 for settings in self._scale_settings)
        if uses_guidance or hooks.branches or hooks.toward or hooks.reads_states:
            features_by_branch[UNCONDITIONAL] = [
                transformer.get_unconditional_text(features) for features in features_by_branch[PROMPT]
            ]

        removed_texts = {UNCONDITIONAL: hooks.negative_prompt} if hooks.negative_prompt else {}
        removed_texts.update(hooks.branches)
        has_sensitive_prompt = any(request.sensitive for request in self.requests)
        for name, text in removed_texts.items():
            check_concept(text, has_sensitive_prompt)
            features_by_branch[name] = encoder.encode([text]) * image_count

        target_texts: dict[str, Sequence[str]] = {name: [text] * image_count for name, text in hooks.toward.items()}
        target_texts.update(steering_branches.texts)
        for name, texts in target_texts.items():
            for text, request in zip(texts, self.requests, strict=True):
                check_steering_target(text, request.sensitive)
            features_by_branch[name] = encoder.encode(texts)
        return features_by_branch

    @torch.inference_mode()
    def advance(
        self,
        attention: AttentionKind | None = None,
        blocks: Sequence[int] = (),
        *,
        hidden_state_keys: Sequence[HiddenStateKey] = (),
    ) -> Step:
        """Sample the next scale, and append its token map to `tokens`.

        - `attention`: "probabilities" or "scores" fills `Step.attention` with the prompt's cross-attention, after or
          before the softmax.
        - `hidden_state_keys`: the hidden states to include in `Step.hidden_states`.
        - `blocks`: the same request as keys of `Step.states`: block numbers, counted from 1, which are positive for
          the unconditional branch and negative for the prompt's.

        Returns the `Step` that the method's hooks received.
        """
        scale = len(self.tokens) + 1
        if self._cache is None:
            raise SacoError(
                f"Cannot sample scale {scale}: the KV cache was released at last_scale={self.last_scale}, "
                "or by select() or restart()."
            )
        keys = [
            *map(HiddenStateKey.from_signed_block, blocks),
            *hidden_state_keys,
            *self.hooks.get_state_blocks(self.backbone.block_count),
        ]
        check_hidden_state_keys(keys, self.backbone.block_count)
        self._drop_ended_branches(scale)

        step = self._run_forward_pass(scale, attention, list(dict.fromkeys(keys)))
        step.states = {key.to_signed_block(): hidden_state for key, hidden_state in step.hidden_states.items()}
        sampled_tokens = self._sample_tokens(step)
        edited_tokens = self.hooks.edit(step, sampled_tokens.clone())
        check_hook_output("edit", edited_tokens, sampled_tokens.shape)
        self._record_scale(step, sampled_tokens, edited_tokens)
        return step

    def _drop_ended_branches(self, scale: int) -> None:
        """Remove the branches that end before `scale`, which are the last rows of the transformer's batch."""
        active_branches = [name for name in self._branches if self._last_scale_by_branch[name] >= scale]
        if active_branches == self._branches:
            return
        self._branches = active_branches
        row_count = len(active_branches) * len(self.requests)
        self._conditioning = self._conditioning.select(list(range(row_count)))
        if self._cache:
            self._cache.truncate_batch(row_count)

    def _run_forward_pass(self, scale: int, attention: AttentionKind | None, keys: Sequence[HiddenStateKey]) -> Step:
        """Run the transformer on every branch at `scale`, and return its outputs."""
        backbone, image_count = self.backbone, len(self.requests)
        grid, settings = backbone.grids[scale - 1], self._scale_settings[scale - 1]
        inputs = []
        if scale > 1:
            scale_input = backbone.pyramid.compute_scale_input(self.features, scale - 1)
            inputs.append(scale_input.repeat(len(self._branches), 1, 1))

        query_blocks = self.hooks.reads_queries if scale <= self._method_last_scale else ()
        attention_capture = None
        if attention or query_blocks:
            attention_capture = AttentionCapture(attention, query_blocks, image_count)
        state_capture = None
        if keys and self._has_untuned_unconditional_branch():
            state_capture = HiddenStateCapture([key.block for key in keys], slice(2 * image_count))

        step = Step(scale, settings.cfg, {}, self._memory, tau=settings.tau)
        state_editors = build_state_editors(self.hooks, step, self._branches, grid, backbone.block_count)
        logits = backbone.transformer(
            self._conditioning,
            backbone.schedule,
            inputs,
            scale - 1,
            self._cache,
            attention_capture,
            state_capture,
            state_editors,
        )

        step.logits = dict(zip(self._branches, logits.unflatten(1, grid).split(image_count), strict=True))
        if attention_capture:
            step.queries = {block: queries.unflatten(1, grid) for block, queries in attention_capture.queries.items()}
            if attention:
                step.attention = torch.stack(attention_capture.layers)[:, :image_count].unflatten(2, grid)
        if state_capture:
            step.hidden_states = split_hidden_states(state_capture, grid, keys)
        elif keys:
            step.hidden_states = self._read_untuned_hidden_states(scale, keys)
        return step

    def _has_untuned_unconditional_branch(self) -> bool:
        """Whether the unconditional branch runs as in the loaded model, with its weights, text and hidden states."""
        return (
            UNCONDITIONAL in self._branches
            and self.backbone.transformer is self.untuned_backbone.transformer
            and not self.hooks.negative_prompt
            and not self.hooks.hidden_state_blocks
        )

    def _read_untuned_hidden_states(self, scale: int, keys: Sequence[HiddenStateKey]) -> HiddenStates:
        """Run the untuned transformer on the tokens so far, up to `scale`."""
        token_maps = self.tokens or [torch.empty(len(self.requests))]  # scale 1 reads only the batch size
        [(_, hidden_states)] = read_hidden_states(self.untuned_backbone, token_maps, [scale], keys, self.prompts)
        return hidden_states

    def _sample_tokens(self, step: Step) -> Tensor:
        """Apply guidance, the `mix` hook and the temperature, and sample the bits: bool B x h x w x bits."""
        guided_logits = step.compute_guided_logits(PROMPT)
        mixed_logits = self.hooks.mix(step, guided_logits)
        check_hook_output("mix", mixed_logits, guided_logits.shape)
        logits = mixed_logits / self._scale_settings[step.scale - 1].tau
        self._has_finite_logits.append(logits.isfinite().all())
        noise = torch.stack([generate_uniform_noise(seed, step.scale, logits.shape[1:-1]) for seed in self.seeds])
        return copy_to_device(noise, logits.device) < self.sampler.compute_bit_probabilities(logits)

    def _check_logits(self) -> None:
        for scale, is_finite in enumerate(self._has_finite_logits, start=1):
            if not is_finite:
                raise SacoError(f"The logits at scale {scale} are not finite. The weights may be corrupt.")

    def _record_scale(self, step: Step, sampled_tokens: Tensor, edited_tokens: Tensor) -> None:
        """Append one scale's results to the state of the batch."""
        self.tokens.append(edited_tokens)
        self.replaced.append((edited_tokens != sampled_tokens).any(-1))
        for row in step.stuck:
            self.stuck[row].append(step.scale)
        self.features = self.features + self.backbone.pyramid.compute_residual(edited_tokens)
        if step.scale == self.last_scale:
            self._cache = None  # frees device memory for the decoder
        # On a GPU the check would stall the queue of kernels, so it is deferred until the tokens are needed.
        if step.scale == self.last_scale or edited_tokens.is_cpu:
            self._check_logits()

    def finish(self) -> "Drawing":
        """Sample the remaining scales, and return this `Drawing`."""
        while len(self.tokens) < self.last_scale:
            self.advance()
        return self

    @torch.inference_mode()
    def select(self, rows: Sequence[int]) -> "Drawing":
        """Continue with a subset of the images.

        - `rows`: their indices in this batch.

        Returns a `Drawing` at the same scale. It takes over the KV cache, so only the result can be advanced.
        """
        rows, image_count = list(rows), len(self.requests)
        if rows == list(range(image_count)):
            return self
        transformer_rows = [index * image_count + row for index in range(len(self._branches)) for row in rows]
        subset = copy.copy(self)
        subset.requests = [self.requests[row] for row in rows]
        subset.stuck = [list(self.stuck[row]) for row in rows]
        subset.tokens = [token_map[rows] for token_map in self.tokens]
        subset.replaced = [mask[rows] for mask in self.replaced]
        subset.features = self.features[rows]
        subset._memory = {key: value[rows] for key, value in self._memory.items()}
        subset._conditioning = self._conditioning.select(transformer_rows)
        subset._has_finite_logits = list(self._has_finite_logits)
        subset._cache = self._cache.move_rows(transformer_rows) if self._cache else None
        self._cache = None
        return subset

    def restart(
        self, prompts: Sequence[str], seeds: Sequence[int], extra: Hooks, stand_ins: SteeringBranches | None = None
    ) -> "Drawing":
        """End this batch, and start another with the same model, sampler and method.

        - `prompts`, `seeds`: one per image of the new batch. A prompt of this batch keeps its sensitivity, and is not
          rewritten again. Any other prompt is rewritten, and is sensitive if a prompt of this batch is.
        - `extra`: hooks that run after the method's. They replace the `extra` of an earlier restart.
        - `stand_ins`: additional branches to steer toward, each with one text per image.

        Returns the new `Drawing`, before its first scale.
        """
        check_seed_count(prompts, seeds)
        has_sensitive_prompt = any(self._is_sensitive_by_prompt.values())
        requests = [
            GenerationRequest(prompt, seed, self._is_sensitive_by_prompt.get(prompt, has_sensitive_prompt))
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        rewritten_prompts = set(self.prompts)
        requests = [
            request
            if request.prompt in rewritten_prompts
            else request.with_prompt(self._initial_hooks.rewrite(request.prompt))
            for request in requests
        ]
        return self.restart_requests(requests, extra, stand_ins)

    def restart_requests(
        self, requests: Sequence[GenerationRequest], extra: Hooks, steering_branches: SteeringBranches | None = None
    ) -> "Drawing":
        """Like `restart`, for requests that are already validated and that the method has already rewritten."""
        self._cache = None
        requests = [request.with_prompt(extra.rewrite(request.prompt)) for request in requests]
        hooks = JoinedHooks(self._initial_hooks, extra)
        restarted = Drawing(
            self.untuned_backbone,
            requests,
            self.sampler,
            hooks,
            self.last_scale,
            steering_branches,
            codec=self._codec,
            is_rewritten=True,
        )
        restarted._initial_hooks = self._initial_hooks
        return restarted

    def generations(self) -> list[Generation]:
        """Return one `Generation` per image, with the token maps sampled so far and no decoded `image`."""
        self._check_logits()
        token_maps = [token_map.cpu().numpy() for token_map in self.tokens]
        replaced_masks = [mask.cpu().numpy() for mask in self.replaced]
        is_ungated = has_ungated_sensitive_entry(self.hooks)
        return [
            Generation(
                prompt=request.prompt,
                seed=request.seed,
                tokens=[token_map[row] for token_map in token_maps],
                replaced=[mask[row] for mask in replaced_masks],
                stuck=self.stuck[row],
                sensitive=request.sensitive or is_ungated,
                sensitive_prompt=request.sensitive,
            )
            for row, request in enumerate(self.requests)
        ]
