"""Counts the FLOPs that PyTorch executes, including the kernels that its `FlopCounterMode` does not support."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

Shape = Sequence[int]


def _count_layer_flops(input_shape: Shape, weight_shape: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    """Count a linear layer or a convolution."""
    return 2 * math.prod(out_shape) * math.prod(weight_shape[1:])


def _count_addmm_flops(bias_shape: Shape, left_shape: Shape, right_shape: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(left_shape) * right_shape[1]


def _count_attention_flops(query_shape: Shape, key_shape: Shape, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query_shape) * key_shape[-2]


def count_flops(function: Callable[[], object]) -> int:
    """Call `function`, and count the FLOPs of its products, convolutions and attention. A multiply-add is two."""
    formulas = {}
    if torch.backends.mkldnn.is_available():
        formulas = {
            torch.ops.mkldnn._linear_pointwise: _count_layer_flops,
            torch.ops.mkldnn._convolution_pointwise: _count_layer_flops,
            torch.ops.aten._addmm_activation: _count_addmm_flops,
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops,
        }
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        function()
    return counter.get_total_flops()
