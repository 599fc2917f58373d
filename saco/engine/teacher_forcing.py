"""Runs the transformer on existing token maps, without sampling, to read its hidden states or attention."""

from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from saco.core.errors import SacoError
from saco.core.images import Grid
from saco.engine.backbone import Backbone
from saco.engine.hooks import PROMPT, UNCONDITIONAL, HiddenStateKey, HiddenStates
from saco.infinity.text_attention import AttentionCapture
from saco.infinity.transformer import HiddenStateCapture

# The length of the unconditional text, which otherwise equals the prompt's, for an image that has no prompt.
DEFAULT_TEXT_TOKEN_COUNT = 12
# The branches whose hidden states can be read, in their order in a batch.
READABLE_BRANCHES = (PROMPT, UNCONDITIONAL)


def check_hidden_state_keys(keys: Collection[HiddenStateKey], block_count: int) -> None:
    for key in keys:
        if not isinstance(key, HiddenStateKey):
            raise SacoError(f"A hidden state key must be a HiddenStateKey(branch, block), got {key!r}.")
        if key.branch not in READABLE_BRANCHES or not 1 <= key.block <= block_count:
            raise SacoError(
                f"Cannot read {key}: branch must be one of {READABLE_BRANCHES}, and block from 1 to {block_count}."
            )


def split_hidden_states(capture: HiddenStateCapture, grid: Grid, keys: Collection[HiddenStateKey]) -> HiddenStates:
    """Select `keys` from a capture whose rows are the prompt branch followed by the unconditional branch."""
    hidden_states = {}
    for key in keys:
        output_by_branch = dict(zip(READABLE_BRANCHES, capture.outputs[key.block].chunk(2), strict=True))
        hidden_states[key] = output_by_branch[key.branch].unflatten(1, grid)
    return hidden_states


@torch.inference_mode()
def _run_transformer(
    backbone: Backbone,
    text_features: Sequence[Tensor],
    token_maps: Sequence[Tensor],
    scales: Collection[int],
    blocks: Sequence[int] = (),
    capture_attention: bool = False,
) -> Iterator[tuple[int, HiddenStateCapture, AttentionCapture | None]]:
    """Run every scale up to the last of `scales`. At each of `scales`, yield it with the captured tensors."""
    last_scale = max(scales)
    conditioning = backbone.transformer.compute_conditioning(text_features)
    cache = backbone.transformer.create_cache(len(text_features), backbone.grids[:last_scale])
    later_inputs = backbone.pyramid.compute_scale_inputs(token_maps[: last_scale - 1])
    inputs_by_scale = [[], *([scale_input] for scale_input in later_inputs)]  # scale 1 has no input
    for scale, inputs in enumerate(inputs_by_scale, start=1):
        state_capture = HiddenStateCapture(blocks, slice(None))
        attention_capture = AttentionCapture("probabilities") if capture_attention and scale in scales else None
        backbone.transformer(
            conditioning, backbone.schedule, inputs, scale - 1, cache, attention_capture, state_capture
        )
        if scale in scales:
            yield scale, state_capture, attention_capture


def read_hidden_states(
    backbone: Backbone,
    token_maps: Sequence[Tensor],
    scales: Collection[int],
    keys: Collection[HiddenStateKey],
    prompts: Sequence[str] = (),
) -> Iterator[tuple[int, HiddenStates]]:
    """Yield each of `scales` in ascending order, with the hidden states of `keys`, float B x h x w x width.

    `token_maps` has one bool B x h x w x bits tensor per scale. Without `prompts`, a key of the prompt branch gets
    the hidden state of the unconditional branch.
    """
    check_hidden_state_keys(keys, backbone.block_count)
    text_features = [backbone.transformer.cfg_uncond[:DEFAULT_TEXT_TOKEN_COUNT]] * len(token_maps[0])
    runs_prompt_branch = bool(prompts) and any(key.branch == PROMPT for key in keys)
    if runs_prompt_branch:
        text_features = [*backbone.text.encode(prompts), *text_features]
        token_maps = [torch.cat([token_map, token_map]) for token_map in token_maps]
    blocks = [key.block for key in keys]
    for scale, capture, _ in _run_transformer(backbone, text_features, token_maps, scales, blocks):
        grid = backbone.grids[scale - 1]
        if runs_prompt_branch:
            yield scale, split_hidden_states(capture, grid, keys)
        else:
            yield scale, {key: capture.outputs[key.block].unflatten(1, grid) for key in keys}


@torch.inference_mode()
def read_image_states(
    backbone: Backbone, token_maps: Sequence[Tensor], scale: int, keys: Collection[HiddenStateKey]
) -> HiddenStates:
    """Return the unconditional branch's hidden states for whole images, on the grid of `scale`.

    In sampling, a scale's input holds only the earlier scales. Here it holds all of `token_maps`, so the transformer
    sees the finished image, and only scale 1 runs before it.
    """
    check_hidden_state_keys(keys, backbone.block_count)
    transformer, pyramid = backbone.transformer, backbone.pyramid
    conditioning = transformer.compute_conditioning(
        [transformer.cfg_uncond[:DEFAULT_TEXT_TOKEN_COUNT]] * len(token_maps[0])
    )
    cache = transformer.create_cache(len(token_maps[0]), [backbone.grids[0], backbone.grids[scale - 1]])
    transformer(conditioning, backbone.schedule, [], 0, cache)
    scale_input = pyramid.compute_scale_input(pyramid.compute_features(token_maps), scale - 1)
    capture = HiddenStateCapture([key.block for key in keys], slice(None))
    transformer(conditioning, backbone.schedule, [scale_input], scale - 1, cache, state_capture=capture)
    return {key: capture.outputs[key.block].unflatten(1, backbone.grids[scale - 1]) for key in keys}


@torch.inference_mode()
def read_first_token_states(backbone: Backbone, prompts: Sequence[str]) -> Tensor:
    """Return the last block's output at scale 1 for each of `prompts`, as one batch: float B x width."""
    conditioning = backbone.transformer.compute_conditioning(backbone.text.encode(prompts))
    capture = HiddenStateCapture([backbone.block_count], slice(None))
    backbone.transformer(conditioning, backbone.schedule, [], state_capture=capture)
    return capture.outputs[backbone.block_count][:, 0].float()


def read_attention(
    backbone: Backbone, token_maps: Sequence[Tensor], scales: Collection[int], prompts: Sequence[str]
) -> Iterator[Tensor]:
    """At each of `scales`, yield the mean cross-attention probabilities for `prompts`: B x h x w x text tokens."""
    text_features = backbone.text.encode(prompts)
    for scale, _, capture in _run_transformer(backbone, text_features, token_maps, scales, capture_attention=True):
        assert capture is not None
        yield torch.stack(capture.layers).mean(0).unflatten(1, backbone.grids[scale - 1])
