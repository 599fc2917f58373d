"""Selects the fastest kernel for each matrix product, convolution and attention on each device.

A product runs in the precision of its weights, so that the operations around it can stay in fp32.
"""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Activation = Literal["none", "gelu", "swish"]  # oneDNN's names; "gelu" is the tanh approximation
_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_HOPPER_COMPUTE_CAPABILITY = 9


def is_plain_inference(x: Tensor) -> bool:
    """Whether gradients and autocast are both off. The fused kernels support neither."""
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type))


def _run_public_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    output = F.linear(x, weight, bias)
    if activation == "swish":
        return F.silu(output)
    if activation == "gelu":
        return F.gelu(output, approximate="tanh")
    return output


def _run_private_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Fuse the activation into the product. On AMD CPUs, oneDNN's fp32 is also twice as fast as PyTorch's default."""
    if x.is_cpu:
        algorithm = "tanh" if activation == "gelu" else ""
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)
    if activation == "gelu" and bias is not None:  # on CUDA, use_gelu selects the tanh approximation
        return torch._addmm_activation(bias, x.flatten(0, -2), weight.T, use_gelu=True).unflatten(0, x.shape[:-1])
    return _run_public_linear(x, weight, bias, activation)


def _run_private_convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: object) -> Tensor:
    """`options` are the padding, stride, dilation and groups."""
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *options, "none", [], "")


@cache
def has_private_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch's private kernels, which any release may change, exist and agree with its public ones."""
    x = torch.linspace(-1, 1, 64).view(8, 8).to(device, dtype)
    try:
        if x.is_cpu and dtype != torch.float32 and not torch.cpu._is_avx512_bf16_supported():
            return False  # oneDNN would emulate bf16, which is slow
        output_pairs = [
            (_run_private_linear(x, x, x[0], activation), _run_public_linear(x, x, x[0], activation))
            for activation in get_args(Activation)
        ]
        if x.is_cpu:
            image, filters = x.view(1, 4, 4, 4), x[:2].view(4, 4, 1, 1)
            private_output = _run_private_convolution(image, filters, None, (0, 0), (1, 1), (1, 1), 1)
            output_pairs.append((private_output, F.conv2d(image, filters)))
    except (AttributeError, RuntimeError, TypeError):
        return False
    tolerance = 1e-5 if dtype == torch.float32 else 0.05
    return all(torch.allclose(private, public, atol=tolerance) for private, public in output_pairs)


def _can_use_private_kernels(x: Tensor) -> bool:
    return (x.is_cpu or x.is_cuda) and is_plain_inference(x) and has_private_kernels(x.device, x.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: Activation = "none") -> Tensor:
    """Like `torch.nn.functional.linear` followed by `activation`, in the dtype of `weight`."""
    x = x.to(weight.dtype)
    if bias is not None:
        bias = bias.to(weight.dtype)
    kernel = _run_private_linear if _can_use_private_kernels(x) else _run_public_linear
    return kernel(x, weight, bias, activation)


class Linear(nn.Linear):
    """An `nn.Linear` that uses `linear`."""

    activation: Activation = "none"

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation)


def replace_linear_layers(network: nn.Module) -> None:
    """Turn every `nn.Linear` of another library's `network` into a `Linear`, in place."""
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = Linear


def convolve(x: Tensor, layer: nn.Conv2d) -> Tensor:
    """Apply `layer` to `x`, in the dtype of its weight."""
    x = x.to(layer.weight.dtype)
    if x.is_cpu and _can_use_private_kernels(x):
        options = layer.padding, layer.stride, layer.dilation, layer.groups
        return _run_private_convolution(x, layer.weight, layer.bias, *options)
    return layer(x)


def multiply_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Return a batched matrix product in fp32, without rounding it to the precision of the inputs."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.bmm(left, right, torch.float32)
    return left.float() @ right.float()


def select_attention_kernels(device: torch.device, cudnn: bool) -> AbstractContextManager[object]:
    """Return a context that sets the priority of the attention backends.

    cuDNN is the fastest on Hopper GPUs, but slow to plan each new shape. Set `cudnn` only for large, fixed shapes.
    """
    # Under gradient checkpointing, a block is recomputed outside this context and must use the same kernel again.
    if device.type != "cuda" or torch.is_grad_enabled():
        return nullcontext()
    backends = list(_BACKENDS_WITHOUT_CUDNN)
    if cudnn and torch.cuda.get_device_capability(device)[0] == _HOPPER_COMPUTE_CAPABILITY:
        backends.insert(0, SDPBackend.CUDNN_ATTENTION)
    return sdpa_kernel(backends, set_priority=True)
