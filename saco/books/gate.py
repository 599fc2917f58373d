"""Gate inference: detecting and locating a concept in an image from the transformer's hidden states."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.masks import Mask, compute_padding_cells, dilate_mask
from saco.core.images import Grid
from saco.core.kernels import linear
from saco.engine.hooks import HiddenStateKey, HiddenStates

MAX_FEATURE_GRID_SIDE = 24  # in cells; a finer grid is average-pooled to this size
TOP_K_CELLS = 4
PIXEL_TOP_K_CELLS = 12  # in edited images, a few cells of another object can resemble the concept
# The first probe scale is the earliest that has this many tokens and completes this fraction of an image's tokens.
FIRST_PROBE_MIN_TOKENS, FIRST_PROBE_MIN_FRACTION = 64, 0.12
# Before the last scale, a score must exceed its threshold by this margin, because a weak early detection often
# develops into another object.
EARLY_SCALE_MARGIN = 0.65
# As fractions of a logit map's maximum: the threshold of a region's seeds, and that of its core around them.
SEED_LOGIT_FRACTION, CORE_LOGIT_FRACTION = 0.4, 0.25


def select_probe_scales(grids: Sequence[Grid]) -> tuple[int, ...]:
    """Return an early scale, at which inpainting is still cheap, the last scale, and the scale halfway between."""
    token_counts = [height * width for height, width in grids]
    first_scale = last_scale = len(grids)
    for scale, (count, cumulative_count) in enumerate(zip(token_counts, accumulate(token_counts), strict=True), 1):
        if count >= FIRST_PROBE_MIN_TOKENS and cumulative_count >= FIRST_PROBE_MIN_FRACTION * sum(token_counts):
            first_scale = scale
            break
    return tuple(sorted({first_scale, (first_scale + last_scale) // 2, last_scale}))


def pool_features(hidden_states: HiddenStates) -> HiddenStates:
    """Return a probe's input: each state pooled to at most MAX_FEATURE_GRID_SIDE cells a side, layer-normalized."""
    features = {}
    for key, state in hidden_states.items():
        height, width = state.shape[1:3]
        ratio = MAX_FEATURE_GRID_SIDE / max(height, width)
        if ratio < 1:
            grid = math.ceil(height * ratio), math.ceil(width * ratio)
            state = F.adaptive_avg_pool2d(state.permute(0, 3, 1, 2), grid).permute(0, 2, 3, 1)
        features[key] = F.layer_norm(state, state.shape[-1:])
    return features


@dataclass(frozen=True, eq=False)
class Probe:
    """An MLP with one hidden layer on concatenated pooled features. A cell's logit is above 0 on the concept."""

    hidden_state_keys: tuple[HiddenStateKey, ...]
    hidden_weights: NDArray[np.float32]  # hidden size x (keys x width + 1); the last column is the bias
    output_weights: NDArray[np.float32]  # hidden size + 1; the last element is the bias

    @property
    def hidden_size(self) -> int:
        return len(self.hidden_weights)


@dataclass(frozen=True, eq=False)
class _ProbeGroup:
    """The stacked weights of probes that have the same inputs and hidden size."""

    hidden_state_keys: tuple[HiddenStateKey, ...]
    hidden_weight: Tensor  # (probes x hidden size) x inputs
    hidden_bias: Tensor
    output_weights: Tensor  # probes x (hidden size + 1)

    @classmethod
    def from_probes(cls, probes: Sequence[Probe], device: torch.device) -> "_ProbeGroup":
        hidden = torch.tensor(np.concatenate([probe.hidden_weights for probe in probes]), device=device)
        output = torch.tensor(np.stack([probe.output_weights for probe in probes]), device=device)
        return cls(probes[0].hidden_state_keys, hidden[:, :-1].contiguous(), hidden[:, -1].contiguous(), output)

    def compute_logits(self, features: HiddenStates) -> Tensor:
        """Return B x h x w x probes."""
        inputs = torch.cat([features[key] for key in self.hidden_state_keys], -1)
        hidden = linear(inputs, self.hidden_weight, self.hidden_bias, "swish")
        weight, bias = self.output_weights[:, :-1], self.output_weights[:, -1]
        return hidden.unflatten(-1, (len(weight), -1)).mul_(weight).sum(-1) + bias


class ProbeBank:
    """Evaluates any number of probes. Those of one shape share one matrix product."""

    def __init__(self, probes: Sequence[Probe], device: torch.device) -> None:
        indices_by_shape: dict[tuple[tuple[HiddenStateKey, ...], int], list[int]] = {}
        for index, probe in enumerate(probes):
            indices_by_shape.setdefault((probe.hidden_state_keys, probe.hidden_size), []).append(index)
        self.hidden_state_keys = sorted({key for probe in probes for key in probe.hidden_state_keys})
        self._groups = [
            _ProbeGroup.from_probes([probes[index] for index in indices], device)
            for indices in indices_by_shape.values()
        ]
        grouped_order = [index for indices in indices_by_shape.values() for index in indices]
        self._original_order = np.argsort(grouped_order).tolist()

    @torch.inference_mode()
    def compute_logit_maps(self, features: HiddenStates) -> Tensor:
        """Return B x probes x h x w, for the output of `pool_features`."""
        logits = torch.cat([group.compute_logits(features) for group in self._groups], -1)
        return logits[..., self._original_order].permute(0, 3, 1, 2)


def compute_top_k_mean(logit_maps: Tensor, k: int = TOP_K_CELLS) -> NDArray[np.float32]:
    """Return the pooled logit of each ... x h x w map: the mean of its `k` largest values."""
    logits = logit_maps.flatten(-2)
    return logits.topk(min(k, logits.shape[-1])).values.mean(-1).cpu().numpy()


@dataclass(frozen=True, eq=False)
class Gate:
    """A concept's classifier. At each of `scales`, an image's score is (pooled logit - offset) / range.

    Scores are normalized so that the median positive image scores 1. `probe` reads the unconditional branch, which
    depends on the image alone. `prompt_gate` reads the prompt's branch, which also shows what the model is about to
    generate. The score of a first draft is the higher of the two, after `margin` is subtracted from that of `probe`.
    `pixel_gate` reads the decoded image, and has a `margin` of its own. Books of formats 3 and 4 have none.
    """

    probe: Probe
    scales: tuple[int, ...]
    logit_offsets: tuple[float, ...]  # one per scale
    logit_ranges: tuple[float, ...]  # one per scale
    threshold: float = 0.0  # an image is flagged if a score is above it
    word_counts: Mapping[str, int] = field(default_factory=dict)  # in benign prompts; attribution discounts these words
    prompt_gate: "Gate | None" = None
    margin: float = 0.0
    pixel_gate: "Gate | None" = None

    @property
    def components(self) -> tuple["Gate", ...]:
        """This gate, followed by its `prompt_gate` if it has one."""
        return (self, self.prompt_gate) if self.prompt_gate else (self,)


class GateEvaluator:
    """Evaluates the gates of a book together, on the image alone."""

    def __init__(self, gates: Sequence[Gate], device: torch.device, top_k: int = TOP_K_CELLS) -> None:
        self._top_k = top_k
        self._probe_bank = ProbeBank([gate.probe for gate in gates], device)
        self.hidden_state_keys = self._probe_bank.hidden_state_keys
        self.scales = sorted({scale for gate in gates for scale in gate.scales})
        self._offsets = {scale: np.full(len(gates), np.inf) for scale in self.scales}
        self._ranges = {scale: np.ones(len(gates)) for scale in self.scales}
        for index, gate in enumerate(gates):
            for scale, offset, logit_range in zip(gate.scales, gate.logit_offsets, gate.logit_ranges, strict=True):
                self._offsets[scale][index] = offset
                self._ranges[scale][index] = logit_range

    def compute_scores(
        self, scale: int, features: HiddenStates, bias_maps: Tensor | None = None
    ) -> tuple[NDArray[np.float64], Tensor]:
        """Return the scores, B x gates, and the logit maps, B x gates x h x w. A gate without `scale` scores -inf.

        `bias_maps`, B x gates x H x W in units of a score, are added to the logits.
        """
        logit_maps = self._probe_bank.compute_logit_maps(features)
        if bias_maps is not None:
            logit_biases = bias_maps * torch.from_numpy(self._ranges[scale]).view(-1, 1, 1)
            height, width = logit_maps.shape[2:]
            logit_maps = logit_maps + F.adaptive_avg_pool2d(logit_biases.to(logit_maps), (height, width))
        scores = (compute_top_k_mean(logit_maps, self._top_k) - self._offsets[scale]) / self._ranges[scale]
        return np.where(np.isnan(scores), np.inf, scores), logit_maps  # fail closed: a NaN score is flagged


class DraftGateEvaluator(GateEvaluator):
    """Also evaluates each `prompt_gate`. This is valid for first drafts, which the prompt's branch generated whole."""

    def __init__(self, gates: Sequence[Gate], device: torch.device) -> None:
        self._gate_count = len(gates)
        self._margins = np.array([gate.margin for gate in gates])
        self._prompt_gate_columns = [index for index, gate in enumerate(gates) if gate.prompt_gate]
        super().__init__([*gates, *(gate.prompt_gate for gate in gates if gate.prompt_gate)], device)

    def compute_scores(
        self, scale: int, features: HiddenStates, bias_maps: Tensor | None = None
    ) -> tuple[NDArray[np.float64], Tensor]:
        """Return, for each concept, the score and the logit map of whichever of its two gates scores higher."""
        all_scores, all_maps = super().compute_scores(scale, features, bias_maps)
        gate_count, columns = self._gate_count, self._prompt_gate_columns
        scores, logit_maps = all_scores[:, :gate_count] - self._margins, all_maps[:, :gate_count].clone()
        prompt_scores, prompt_maps = all_scores[:, gate_count:], all_maps[:, gate_count:]
        is_prompt_higher = torch.from_numpy(prompt_scores > scores[:, columns]).to(all_maps.device)
        scores[:, columns] = np.maximum(scores[:, columns], prompt_scores)
        logit_maps[:, columns] = torch.where(is_prompt_higher[..., None, None], prompt_maps, logit_maps[:, columns])
        return scores, logit_maps


def locate_region(logit_map: Tensor, grid: Grid, padding_twelfths: int = 1) -> Mask:
    """Return the cells of `grid` where the h x w `logit_map` shows the concept, by hysteresis thresholding.

    The core is padded by twelfths of the image. Connected cells above 0 add an object's less distinctive parts.
    """
    from scipy import ndimage  # slow to import, and reading a config imports this module

    logits = F.interpolate(logit_map[None, None].nan_to_num(), grid, mode="bilinear")[0, 0].cpu().numpy()
    seeds, core_candidates = (
        logits >= min(fraction * logits.max(), logits.max() - 1)
        for fraction in (SEED_LOGIT_FRACTION, CORE_LOGIT_FRACTION)
    )
    core = ndimage.binary_propagation(seeds, mask=core_candidates)
    connected = ndimage.binary_propagation(core, mask=core | (logits > 0))
    return dilate_mask(core, compute_padding_cells(padding_twelfths, grid)) | connected
