"""Infinity's next-scale transformer. Parameter and module names are checkpoint keys."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from saco.core.fusing import fused
from saco.core.kernels import Linear, select_attention_kernels
from saco.infinity.attention import SelfAttention, compute_rotary_tables
from saco.infinity.kv_cache import KeyValueCache
from saco.infinity.schedules import Schedule
from saco.infinity.text_attention import AttentionCapture, CrossAttention, FoldedText, PoolingAttention, ProjectedText

MAX_TEXT_TOKENS = 512
MAX_SCALES = 15
EPSILON = 1e-6
MIN_CUDNN_TOKEN_COUNT = 1024  # at 1024 px, scales of at least this size are 98% of self-attention's work


@dataclass(frozen=True)
class TransformerShape:
    """The transformer's dimensions, as stored in `model.json`. `bits` is the number of bits per token."""

    width: int
    depth: int
    heads: int
    chunks: int
    bits: int
    text_channels: int = 2048


@dataclass(frozen=True)
class Conditioning:
    """Everything that the transformer derives from a batch of texts. It is computed once and used at every scale."""

    pooled: Tensor  # B x width
    memory: Tensor  # B x text tokens x width
    modulation: Tensor  # B x 1 x 6 x width
    head_modulation: Tensor  # B x 1 x 2 x width
    per_block: list[ProjectedText | FoldedText]

    def select(self, rows: list[int]) -> "Conditioning":
        """Return a copy with only the batch indices `rows`."""
        per_block = [type(text)(*(tensor[rows] for tensor in text)) for text in self.per_block]
        return Conditioning(
            self.pooled[rows], self.memory[rows], self.modulation[rows], self.head_modulation[rows], per_block
        )


@dataclass
class HiddenStateCapture:
    """Collects the outputs of `blocks`, counted from 1, for `rows` of the batch: rows x tokens x width."""

    blocks: Sequence[int]
    rows: slice
    outputs: dict[int, Tensor] = field(default_factory=dict)


@fused
def add_and_normalize(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Return x + gate * update, and its layer norm in `dtype`. `x` and `update` are B x tokens x width.

    `weight` and `bias` are either a LayerNorm's vectors, or B x 1 x width modulations, whose scale is 1 + weight.
    """
    if update is not None:
        x = x + update if gate is None else torch.addcmul(x, gate, update)
    if weight.ndim == 1:
        return x, F.layer_norm(x, x.shape[-1:], weight, bias, epsilon).to(dtype)
    return x, torch.addcmul(bias, F.layer_norm(x, x.shape[-1:], eps=epsilon), 1 + weight).to(dtype)


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = Linear(width, 4 * width)
        self.fc1.activation = "gelu"
        self.fc2 = Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x))


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.ada_gss = nn.Parameter(torch.zeros(1, 1, 6, width))
        self.sa = SelfAttention(width, heads)
        self.ca = CrossAttention(width, heads)
        self.ca_norm = nn.LayerNorm(width, eps=EPSILON)
        self.ffn = FeedForward(width)

    def forward(
        self,
        x: Tensor,
        modulation: Tensor,
        text: ProjectedText | FoldedText,
        rotation: Tensor,
        token_counts: Sequence[int],
        cache_view: Tensor | None,
        attention_capture: AttentionCapture | None,
    ) -> Tensor:
        gate1, gate2, scale1, scale2, shift1, shift2 = (modulation + self.ada_gss).unbind(2)
        dtype = self.ffn.fc1.weight.dtype
        x, normed = add_and_normalize(x, None, None, scale1, shift1, EPSILON, dtype)
        update = self.sa(normed, rotation, token_counts, cache_view)
        x, normed = add_and_normalize(x, update, gate1, self.ca_norm.weight, self.ca_norm.bias, EPSILON, dtype)
        x, normed = add_and_normalize(x, self.ca(normed, text, attention_capture), None, scale2, shift2, EPSILON, dtype)
        return torch.addcmul(x, gate2, self.ffn(normed))


class Transformer(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.shape = shape
        self.recompute = False  # whether training uses gradient checkpointing, block by block
        width, text_width = shape.width, shape.text_channels
        self.cfg_uncond = nn.Parameter(torch.randn(MAX_TEXT_TOKENS, text_width) * 0.1)
        self.pos_start = nn.Parameter(torch.zeros(1, 1, width))
        self.text_norm = nn.RMSNorm(text_width, eps=EPSILON)
        self.text_proj_for_sos = nn.ModuleDict({"ca": PoolingAttention(text_width, width)})
        self.text_proj_for_ca = nn.Sequential(Linear(text_width, width), nn.GELU("tanh"), Linear(width, width))
        self.lvl_embed = nn.Embedding(MAX_SCALES, width)
        self.word_embed = Linear(shape.bits, width)
        self.shared_ada_lin = nn.Sequential(nn.SiLU(), Linear(width, 6 * width))
        self.head_nm = nn.ModuleDict({"ada_lin": nn.Sequential(nn.SiLU(), Linear(width, 2 * width))})
        self.head = Linear(width, 2 * shape.bits)
        self.blocks = [Block(width, shape.heads) for _ in range(shape.depth)]
        blocks_per_chunk = shape.depth // shape.chunks  # chunks affect only the names of the weights
        self.block_chunks = nn.ModuleList(
            nn.ModuleDict({"module": nn.ModuleList(self.blocks[start : start + blocks_per_chunk])})
            for start in range(0, shape.depth, blocks_per_chunk)
        )

    @property
    def device(self) -> torch.device:
        return self.pos_start.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the blocks' matrix products."""
        return self.blocks[0].ffn.fc1.weight.dtype

    def get_unconditional_text(self, text: Tensor) -> Tensor:
        """Return the learned unconditional text features, with as many tokens as `text`."""
        return self.cfg_uncond[: len(text)]

    def create_cache(self, row_count: int, grids: Sequence[tuple[int, int]]) -> KeyValueCache:
        """Allocate the KV cache for `row_count` rows, to run one scale of each of `grids` in order."""
        token_counts = [height * width for height, width in grids]
        head_shape = self.shape.heads, self.shape.width // self.shape.heads
        return KeyValueCache(self.shape.depth, row_count, token_counts, head_shape, self.dtype, self.device)

    def compute_conditioning(self, texts: Sequence[Tensor]) -> Conditioning:
        """Each of `texts` is the text encoder's output without padding: tokens x channels."""
        text = self.text_norm(pad_sequence(list(texts), batch_first=True))
        lengths = torch.tensor([len(features) for features in texts], device=text.device)
        mask = (torch.arange(text.shape[1], device=text.device) < lengths[:, None])[:, None, None]
        pooled = self.text_proj_for_sos["ca"](text, mask).float()
        memory = self.text_proj_for_ca(text)
        return Conditioning(
            pooled=pooled,
            memory=memory,
            modulation=self.shared_ada_lin(pooled).view(len(text), 1, 6, -1).float(),
            head_modulation=self.head_nm["ada_lin"](pooled).view(len(text), 1, 2, -1).float(),
            per_block=[block.ca.prepare_text(memory, mask) for block in self.blocks],
        )

    def forward(
        self,
        conditioning: Conditioning,
        schedule: Schedule,
        inputs: Sequence[Tensor],
        first_scale_index: int = 0,
        cache: KeyValueCache | None = None,
        attention_capture: AttentionCapture | None = None,
        state_capture: HiddenStateCapture | None = None,
        state_editors: Mapping[int, Callable[[Tensor], Tensor]] | None = None,
    ) -> Tensor:
        """Return the logits of consecutive scales from `first_scale_index`, counted from 0: B x tokens x bits x 2.

        `inputs` has one B x tokens x bits tensor per scale, except for scale index 0, whose input is the pooled text.
        Teacher forcing passes all scales at once. Sampling passes one, with the earlier scales in `cache`, whose
        contents are all that this function changes. `state_editors` replace the outputs of blocks, counted from 1.
        """
        embeddings = [self.word_embed(scale_input).float() for scale_input in inputs]
        if first_scale_index == 0:
            embeddings.insert(0, conditioning.pooled[:, None] + self.pos_start)
        token_counts = [embedding.shape[1] for embedding in embeddings]
        x = torch.cat(
            [embedding + self.lvl_embed.weight[index] for index, embedding in enumerate(embeddings, first_scale_index)],
            dim=1,
        )
        rotary_tables = compute_rotary_tables(schedule, self.shape.width // self.shape.heads, x.device)
        rotation = torch.cat(rotary_tables[first_scale_index : first_scale_index + len(embeddings)])
        run_block = partial(checkpoint, use_reentrant=False) if self.recompute and x.requires_grad else operator.call
        with select_attention_kernels(x.device, cudnn=x.shape[1] >= MIN_CUDNN_TOKEN_COUNT):
            for index, block in enumerate(self.blocks):
                view = cache.get_block_view(index, x.shape[1]) if cache else None
                text = conditioning.per_block[index]
                x = run_block(block, x, conditioning.modulation, text, rotation, token_counts, view, attention_capture)
                if state_editors and index + 1 in state_editors:
                    x = state_editors[index + 1](x)
                if state_capture and index + 1 in state_capture.blocks:
                    state_capture.outputs[index + 1] = x[state_capture.rows]
        if cache:
            cache.length += x.shape[1]
        scale, shift = conditioning.head_modulation.unbind(2)
        _, normed = add_and_normalize(x, None, None, scale, shift, EPSILON, torch.float32)
        return self.head(normed).float().unflatten(-1, (-1, 2))
