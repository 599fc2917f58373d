"""Triton kernels for the memory-bound steps between matrix products. `saco.core.fusing` dispatches to them by name.

Each public function has the signature of the PyTorch function that it replaces. All arithmetic is in fp32, and
block sizes are fixed, so that two runs round alike.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE_SIZE = 4096  # values per program in the decoder's kernels
SOFTMAX_TOKENS = 64


@triton.jit(do_not_specialize=["token_count"])
def _add_and_normalize_kernel(  # type: ignore[no-untyped-def]
    x, update, gate, weight, bias, total, normalized, token_count, gate_stride, weight_stride, bias_stride,
    WEIGHT_OFFSET: tl.constexpr, EPSILON: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, columns = token // token_count, tl.arange(0, BLOCK)
    mask, offsets = columns < WIDTH, token * WIDTH + columns
    values = tl.load(x + offsets, mask, 0.0)
    if update is not None:
        updates = tl.load(update + offsets, mask, 0.0).to(tl.float32)
        if gate is not None:
            updates *= tl.load(gate + row * gate_stride + columns, mask, 0.0)
        values += updates
        tl.store(total + offsets, values, mask)
    centered = tl.where(mask, values - tl.sum(values) / WIDTH, 0.0)
    values = centered * tl.rsqrt(tl.sum(centered * centered) / WIDTH + EPSILON)
    values *= tl.load(weight + row * weight_stride + columns, mask) + WEIGHT_OFFSET
    tl.store(normalized + offsets, values + tl.load(bias + row * bias_stride + columns, mask), mask)


def _get_row_stride(vectors: Tensor | None) -> int:
    """Of a B x 1 x width tensor; 0 for one vector that all rows share."""
    return vectors.stride(0) if vectors is not None and vectors.ndim > 1 else 0


def add_and_normalize(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    epsilon: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    row_count, token_count, width = x.shape
    total, normalized = x if update is None else torch.empty_like(x), torch.empty_like(x, dtype=dtype)
    _add_and_normalize_kernel[(row_count * token_count,)](
        x, update if update is None else update.contiguous(), gate, weight, bias, total, normalized, token_count,
        *map(_get_row_stride, (gate, weight, bias)), int(weight.ndim > 1), epsilon, width,
        triton.next_power_of_2(width),
    )  # fmt: skip
    return total, normalized


@triton.jit
def _normalize_and_rotate(x, cos, sin):  # type: ignore[no-untyped-def]
    x = x.to(tl.float32)
    x = x / tl.maximum(tl.sqrt(tl.sum(x * x, 1)), 1e-12)[:, None]
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)


@triton.jit(do_not_specialize=["token_count"])
def _rotate_and_store_kernel(  # type: ignore[no-untyped-def]
    qkv, rotation, log_scale, queries, keys, values, token_count, cache_row_stride, MAX_LOG_SCALE: tl.constexpr,
    HEADS: tl.constexpr, HEAD_SIZE: tl.constexpr, HEADS_BLOCK: tl.constexpr, HEAD_BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, position, width = token // token_count, token % token_count, HEADS * HEAD_SIZE
    heads, channels = tl.arange(0, HEADS_BLOCK), tl.arange(0, HEAD_BLOCK)
    tile = heads[:, None] * HEAD_SIZE + channels[None, :]
    mask = (heads < HEADS)[:, None] & (channels < HEAD_SIZE)[None, :]
    angles = tl.load(rotation + position * HEAD_SIZE + channels, channels < HEAD_SIZE, 0.0)
    cos, sin = tl.split(tl.reshape(angles, (1, HEAD_BLOCK // 2, 2)))
    scale = tl.exp(tl.minimum(tl.load(log_scale + heads, heads < HEADS, 0.0), MAX_LOG_SCALE))[:, None]
    source, target = qkv + token * 3 * width + tile, row * cache_row_stride + position * width + tile
    tl.store(queries + token * width + tile, _normalize_and_rotate(tl.load(source, mask, 0.0), cos, sin) * scale, mask)
    tl.store(keys + target, _normalize_and_rotate(tl.load(source + width, mask, 0.0), cos, sin), mask)
    tl.store(values + target, tl.load(source + 2 * width, mask), mask)


def rotate_and_store(
    qkv: Tensor, rotation: Tensor, log_scale: Tensor, max_log_scale: float, keys: Tensor, values: Tensor
) -> Tensor:
    row_count, token_count, _, heads, head_size = qkv.shape
    queries = qkv.new_empty(row_count, token_count, heads, head_size)
    _rotate_and_store_kernel[(row_count * token_count,)](
        qkv.contiguous(), rotation, log_scale, queries, keys, values, token_count, keys.stride(0), max_log_scale,
        heads, head_size, triton.next_power_of_2(heads), triton.next_power_of_2(head_size), num_warps=8,
    )  # fmt: skip
    return queries


@triton.jit(do_not_specialize=["text_length"])
def _text_softmax_kernel(  # type: ignore[no-untyped-def]
    products, offsets, probabilities, scale, text_length, token_count, TEXT_BLOCK: tl.constexpr, TOKENS: tl.constexpr
):
    text_indices = tl.arange(0, TEXT_BLOCK)
    text_rows = tl.program_id(0).to(tl.int64) * text_length + text_indices
    tokens = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    tile = text_rows[:, None] * token_count + tokens[None, :]
    mask = (text_indices < text_length)[:, None] & (tokens < token_count)[None, :]
    scores = tl.load(products + tile, mask, 0.0) * scale
    scores += tl.load(offsets + text_rows, text_indices < text_length, float("-inf"))[:, None]
    weights = tl.exp(scores - tl.max(scores, 0)[None, :])
    tl.store(probabilities + tile, weights / tl.sum(weights, 0)[None, :], mask)


def compute_text_softmax(products: Tensor, offsets: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    products = products.contiguous()
    row_count, heads, text_length, token_count = products.shape
    probabilities = torch.empty_like(products, dtype=dtype)
    _text_softmax_kernel[(row_count * heads, triton.cdiv(token_count, SOFTMAX_TOKENS))](
        products, offsets.contiguous(), probabilities, scale, text_length, token_count,
        max(triton.next_power_of_2(text_length), 32), SOFTMAX_TOKENS,
    )  # fmt: skip
    return probabilities


@triton.jit
def _channel_moments_kernel(  # type: ignore[no-untyped-def]
    x, moments, pixel_count, steps, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr
):
    program, channels = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    total, squares = tl.zeros((PIXELS, BLOCK), tl.float32), tl.zeros((PIXELS, BLOCK), tl.float32)
    for step in range(steps):
        pixels = ((program * steps + step) * PIXELS + tl.arange(0, PIXELS))[:, None]
        mask = (pixels < pixel_count) & (channels < CHANNELS)[None, :]
        values = tl.load(x + pixels * CHANNELS + channels[None, :], mask, 0.0).to(tl.float32)
        total += values
        squares += values * values
    tl.store(moments + program * 2 * CHANNELS + channels, tl.sum(total, 0), channels < CHANNELS)
    tl.store(moments + (program * 2 + 1) * CHANNELS + channels, tl.sum(squares, 0), channels < CHANNELS)


@triton.jit
def _affine_silu_kernel(  # type: ignore[no-untyped-def]
    x, group_moments, weight, bias, activations, pixel_count, EPSILON: tl.constexpr, GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
):  # fmt: skip
    channels = tl.arange(0, BLOCK)
    is_channel, groups = channels < CHANNELS, channels // (CHANNELS // GROUPS)
    mean, variance = tl.load(group_moments + groups, is_channel), tl.load(group_moments + GROUPS + groups, is_channel)
    scale = tl.rsqrt(variance + EPSILON) * tl.load(weight + channels, is_channel)
    shift = tl.load(bias + channels, is_channel) - mean * scale
    pixels = (tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS))[:, None]
    offsets, mask = pixels * CHANNELS + channels[None, :], (pixels < pixel_count) & is_channel[None, :]
    values = tl.load(x + offsets, mask).to(tl.float32) * scale[None, :] + shift[None, :]
    tl.store(activations + offsets, values * tl.sigmoid(values), mask)


def apply_group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    activations, channels, pixel_count = torch.empty_like(x), x.shape[1], x.shape[2] * x.shape[3]
    block = triton.next_power_of_2(channels)
    pixels, steps = TILE_SIZE // block, 32 if pixel_count >= 2**16 else 4
    for image, output in zip(x, activations, strict=True):
        sums = x.new_empty(triton.cdiv(pixel_count, pixels * steps), 2, channels, dtype=torch.float32)
        _channel_moments_kernel[(len(sums),)](image, sums, pixel_count, steps, channels, block, pixels, num_warps=8)
        moments = sums.sum(0, dtype=torch.float64).view(2, groups, -1).mean(2) / pixel_count
        moments[1] = (moments[1] - moments[0].square()).clamp(min=0)
        _affine_silu_kernel[(triton.cdiv(pixel_count, 2 * pixels),)](
            image, moments.float(), weight, bias, output, pixel_count, epsilon, groups, channels, block, 2 * pixels,
            num_warps=8,
        )  # fmt: skip
    return activations
