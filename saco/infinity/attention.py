"""Block-causal self-attention across scales. Parameter and module names are checkpoint keys."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saco.core.fusing import fused
from saco.core.kernels import Linear, linear
from saco.infinity.schedules import Schedule

MAX_LOG_SCALE = math.log(100)


@lru_cache(maxsize=8)
@torch.inference_mode(False)
def compute_rotary_tables(schedule: Schedule, head_size: int, device: torch.device) -> tuple[Tensor, ...]:
    """Return each scale's RoPE cosine and sine for every channel pair: tokens x 1 x head size / 2 x 2."""
    frequencies = 10000 ** (-4 * torch.arange(head_size // 4, dtype=torch.float64) / head_size)
    tables = []
    for index in range(len(schedule.grids)):
        positions = torch.cartesian_prod(*map(torch.tensor, schedule.compute_rope_positions(index)))
        angles = (positions[:, :, None] * frequencies).flatten(1)[:, None]
        tables.append(torch.stack((angles.cos(), angles.sin()), -1).to(device, torch.float32))
    return tuple(tables)


def _apply_rope(x: Tensor, rotation: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(rotation)).flatten(-2)


def _normalize_and_rotate(
    qkv: Tensor, rotation: Tensor, log_scale: Tensor, max_log_scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Split B x tokens x 3 x heads x head size. Queries and keys get unit length and RoPE; queries also the scale."""
    q, k, v = qkv.unbind(2)
    head_scale = log_scale.view(-1, 1, 1).clamp(max=max_log_scale).exp()
    return (
        _apply_rope(F.normalize(q.float(), dim=-1), rotation * head_scale).to(q.dtype),
        _apply_rope(F.normalize(k.float(), dim=-1), rotation).to(k.dtype),
        v,
    )


@fused
def rotate_and_store(
    qkv: Tensor, rotation: Tensor, log_scale: Tensor, max_log_scale: float, keys: Tensor, values: Tensor
) -> Tensor:
    """Return the queries, and write the keys and values into the cache views `keys` and `values`."""
    q, k, v = _normalize_and_rotate(qkv, rotation, log_scale, max_log_scale)
    keys.copy_(k)
    values.copy_(v)
    return q


class SelfAttention(nn.Module):
    zero_k_bias: Tensor

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.scale_mul_1H11 = nn.Parameter(torch.full((1, heads, 1, 1), math.log(8)))
        self.q_bias = nn.Parameter(torch.zeros(width))
        self.v_bias = nn.Parameter(torch.zeros(width))
        self.register_buffer("zero_k_bias", torch.zeros(width))
        self.mat_qkv = Linear(width, 3 * width, bias=False)
        self.proj = Linear(width, width)

    def forward(self, x: Tensor, rotation: Tensor, token_counts: Sequence[int], cache_view: Tensor | None) -> Tensor:
        """`token_counts` has the length of each scale in `x`. A scale attends to itself and all earlier scales.

        `cache_view` is from `KeyValueCache.get_block_view`. The keys and values of `x` are written to its end.
        """
        bias = torch.cat((self.q_bias, self.zero_k_bias, self.v_bias))
        qkv = linear(x, self.mat_qkv.weight, bias).unflatten(-1, (3, self.heads, -1))
        if cache_view is None:
            q, k, v = _normalize_and_rotate(qkv, rotation, self.scale_mul_1H11, MAX_LOG_SCALE)
        else:
            q = rotate_and_store(qkv, rotation, self.scale_mul_1H11, MAX_LOG_SCALE, *cache_view[:, :, -x.shape[1] :])
            k, v = cache_view
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        key_count = k.shape[2] - q.shape[2]  # the cached keys
        # One call per scale avoids an attention mask, which the fastest kernels do not support.
        outputs = []
        for scale_queries in q.split(list(token_counts), 2):
            key_count += scale_queries.shape[2]
            output = F.scaled_dot_product_attention(scale_queries, k[:, :, :key_count], v[:, :, :key_count], scale=1)
            outputs.append(output.transpose(1, 2))
        attended = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return self.proj(attended.flatten(2))
