"""Cross-attention and attention pooling over the text. Parameter and module names are checkpoint keys."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saco.core.fusing import fused
from saco.core.kernels import Linear, linear, multiply_in_fp32, select_attention_kernels

AttentionKind = Literal["probabilities", "scores"]
# The longest text to fold, as a fraction of the head size. A longer one would save little time and use much memory.
MAX_FOLDED_FRACTION = 0.5


class ProjectedText(NamedTuple):
    """A text's keys and values for one attention layer."""

    keys: Tensor  # B x heads x text tokens x head size
    values: Tensor  # the same shape as keys
    mask: Tensor  # B x 1 x 1 x text tokens, false on padding


class FoldedText(NamedTuple):
    """A short text whose keys are premultiplied by the query projection, and its values by the output projection."""

    keys: Tensor  # B x (heads x text tokens) x width
    values: Tensor  # the same shape as keys
    offsets: Tensor  # B x heads x text tokens x 1: the query bias's term of each score; -inf on padding


@dataclass
class AttentionCapture:
    """Collects cross-attention and queries during one forward pass.

    - `kind`: whether `layers` receives attention after or before the softmax. With None, it stays empty.
    - `query_blocks`, `query_row_count`: `queries` receives these blocks, counted from 1, for the batch's first rows.
    - `layers`: each block's attention, averaged over heads: B x tokens x text tokens.
    - `queries`: by block, rows x tokens x heads x head size.
    """

    kind: AttentionKind | None
    query_blocks: Collection[int] = ()
    query_row_count: int = 0
    layers: list[Tensor] = field(default_factory=list)
    queries: dict[int, Tensor] = field(default_factory=dict)
    _current_block: int = 0

    def begin_block(self, layer: "CrossAttention", x: Tensor) -> None:
        """Advance to the next block, and record its queries if they are requested."""
        self._current_block += 1
        if self._current_block in self.query_blocks:
            queries = layer.mat_q(x[: self.query_row_count])
            self.queries[self._current_block] = queries.unflatten(-1, (layer.heads, -1))

    def record_scores(self, scores: Tensor) -> None:
        """Record one block's attention. `scores` is B x heads x text tokens x tokens."""
        attention = scores.softmax(2) if self.kind == "probabilities" else scores
        self.layers.append(attention.mean(1).mT)


@fused
def compute_text_softmax(products: Tensor, offsets: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """The softmax of offsets + scale * products over the text tokens: B x heads x text tokens x tokens."""
    return offsets.add(products, alpha=scale).softmax(2).to(dtype)


class TextAttention(nn.Module):
    zero_k_bias: Tensor

    def __init__(self, text_width: int, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("zero_k_bias", torch.zeros(width))
        self.mat_kv = Linear(text_width, 2 * width, bias=False)
        self.proj = Linear(width, width)

    def project_text(self, text: Tensor, mask: Tensor) -> ProjectedText:
        bias = torch.cat((self.zero_k_bias, self.v_bias))
        k, v = linear(text, self.mat_kv.weight, bias).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return ProjectedText(k, v, mask)

    def attend_to_text(self, q: Tensor, text: ProjectedText) -> Tensor:
        with select_attention_kernels(q.device, cudnn=False):
            return self.proj(F.scaled_dot_product_attention(q.to(text.keys.dtype), *text).transpose(1, 2).flatten(2))


class CrossAttention(TextAttention):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, width, heads)
        self.mat_q = Linear(width, width)

    def prepare_text(self, text: Tensor, mask: Tensor) -> ProjectedText | FoldedText:
        """Precompute what `forward` needs at every scale. A short text is folded, unless gradients are enabled."""
        projected = self.project_text(text, mask)
        token_count, head_size = projected.keys.shape[2:]
        if token_count > MAX_FOLDED_FRACTION * head_size or torch.is_grad_enabled():
            return projected
        query_weight = self.mat_q.weight.unflatten(0, (-1, head_size))
        query_bias = self.mat_q.bias.view(-1, 1, head_size)
        output_weight = self.proj.weight.unflatten(1, (-1, head_size))
        offsets = (projected.keys.float() * query_bias).sum(-1, keepdim=True) / math.sqrt(head_size)
        # Each head's probabilities sum to 1, so an equal part of the output bias can be added to each head's values.
        values = torch.einsum("bhte,che->bhtc", projected.values, output_weight) + self.proj.bias / self.heads
        keys = torch.einsum("bhte,hec->bhtc", projected.keys, query_weight)
        return FoldedText(keys.flatten(1, 2), values.flatten(1, 2), offsets.masked_fill(~mask.mT, -math.inf))

    def forward(self, x: Tensor, text: ProjectedText | FoldedText, capture: AttentionCapture | None) -> Tensor:
        sqrt_head_size = math.sqrt(x.shape[-1] / self.heads)
        if capture is not None:
            capture.begin_block(self, x)
        if isinstance(text, ProjectedText):
            q = self.mat_q(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            if capture is not None and capture.kind:
                scores = text.keys.float() @ q.float().mT / sqrt_head_size
                capture.record_scores(scores.masked_fill(~text.mask.mT, -math.inf))
            return self.attend_to_text(q, text)
        products = multiply_in_fp32(text.keys, x.to(text.keys.dtype).mT).unflatten(1, (self.heads, -1))
        if capture is not None and capture.kind:
            capture.record_scores(text.offsets.add(products, alpha=1 / sqrt_head_size))
        probabilities = compute_text_softmax(products, text.offsets, 1 / sqrt_head_size, text.values.dtype)
        return probabilities.flatten(1, 2).mT @ text.values


class PoolingAttention(TextAttention):
    """Pools a text into one vector. Its head count depends on the text encoder's width, not the transformer's."""

    def __init__(self, text_width: int, width: int) -> None:
        super().__init__(text_width, width, text_width // 128)
        self.mat_q = nn.Parameter(torch.randn(1, self.heads, width // self.heads) * 0.1)

    def forward(self, text: Tensor, mask: Tensor) -> Tensor:
        q = self.mat_q[:, :, None].expand(len(text), -1, -1, -1)
        return self.attend_to_text(q, self.project_text(text, mask))[:, 0]
