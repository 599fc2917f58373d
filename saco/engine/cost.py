"""Estimates of a model's floating-point operations and memory use."""

from itertools import accumulate

from saco.engine.specs import ModelSpec
from saco.infinity.text_attention import MAX_FOLDED_FRACTION

ACTIVATION_BYTES_PER_CHANNEL = 40  # per token of the last scale
FP32_BYTES = 4


def _count_tokens_per_scale(spec: ModelSpec, last_scale: int | None) -> list[int]:
    return [height * width for height, width in spec.grids[:last_scale]]


def estimate_flops(spec: ModelSpec, last_scale: int | None = None, text_tokens: int = 32) -> float:
    """Return the transformer's FLOPs for one image with two branches, up to `last_scale`. A multiply-add is two."""
    width = spec.transformer.width
    token_counts = _count_tokens_per_scale(spec, last_scale)
    # The terms are per block, branch and channel: linear layers, self-attention and cross-attention.
    image_flops = sum(
        token_count * (28 * width + 4 * attended_count + 4 * text_tokens)
        for token_count, attended_count in zip(token_counts, accumulate(token_counts), strict=True)
    )
    text_projection_flops = 4 * text_tokens * width
    return 2.0 * spec.transformer.depth * width * (image_flops + text_projection_flops)


def estimate_bytes_per_image(
    spec: ModelSpec, value_bytes: int, branches: int = 2, last_scale: int | None = None
) -> int:
    """Return the memory for the KV cache, the longest folded text and the last scale's activations.

    `value_bytes` is the size of one value in the transformer's precision, and `branches` the number of branches.
    """
    *cached_counts, last_count = _count_tokens_per_scale(spec, last_scale)
    width = spec.transformer.width
    key_count = sum(cached_counts) + int(MAX_FOLDED_FRACTION * width)
    cache_bytes_per_channel = 2 * spec.transformer.depth * key_count * value_bytes  # keys and values
    cache_bytes_per_channel += 2 * (sum(cached_counts) + last_count) * value_bytes  # the buffer that blocks share
    return branches * width * (cache_bytes_per_channel + ACTIVATION_BYTES_PER_CHANNEL * last_count)


def estimate_training_bytes(
    spec: ModelSpec, parameter_count: int, trained_count: int, value_bytes: int, last_scale: int | None
) -> int:
    """Return the memory that fine-tuning `trained_count` of `parameter_count` values adds to a loaded model."""
    weight_copy_bytes = FP32_BYTES * parameter_count
    optimizer_bytes = 3 * FP32_BYTES * trained_count  # the gradient and Adam's two moments
    token_count = sum(_count_tokens_per_scale(spec, last_scale))
    block_input_bytes = FP32_BYTES * token_count * spec.transformer.width * spec.transformer.depth
    activation_bytes = estimate_bytes_per_image(spec, value_bytes, branches=3, last_scale=last_scale)
    return weight_copy_bytes + optimizer_bytes + block_input_bytes + activation_bytes


def estimate_auxiliary_model_bytes(spec: ModelSpec) -> int:
    """Return the memory for T5, the VAE, CLIP and ImageReward: 7 GiB with a released model's 2,048-channel T5."""
    return 7 * 2**30 * spec.transformer.text_channels // 2048
