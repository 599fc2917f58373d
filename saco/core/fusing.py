"""Dispatches a memory-bound PyTorch function to the Triton kernel of the same name, during inference on a GPU."""

import logging
import os
from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from saco.core.kernels import is_plain_inference

FUSED_DEVICE_TYPES = {"cuda"}
Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def load_kernels(device: torch.device) -> ModuleType | None:
    """The module of Triton kernels, or None if they are disabled or cannot be compiled for `device`."""
    if os.environ.get("TORCH_COMPILE_DISABLE") == "1":
        return None
    try:
        from saco.core import triton_kernels

        scores = torch.ones(1, 1, 1, 1, device=device)
        with torch.cuda.device(device if device.type == "cuda" else -1):
            triton_kernels.compute_text_softmax(scores, scores, 1.0, torch.float32)
    except Exception as error:  # Triton's and the C compiler's errors share no base class
        logging.getLogger(__name__).warning(
            "Triton does not work here, so SaCo runs unfused kernels, which are slower. It needs a C compiler and "
            "Python.h. (%s)",
            str(error).strip().partition("\n")[0][:200],
        )
        return None
    return triton_kernels


def fused(function: Function) -> Function:
    """`function` is the reference, and runs on a CPU, in training, and wherever Triton does not."""

    @wraps(function)
    def dispatch(x: Tensor, *arguments: Any) -> Any:
        device = x.device
        if device.type in FUSED_DEVICE_TYPES and is_plain_inference(x) and (kernels := load_kernels(device)):
            with torch.cuda.device(device if device.type == "cuda" else -1):  # Triton launches on the current device
                return getattr(kernels, function.__name__)(x, *arguments)
        return function(x, *arguments)

    return cast(Function, dispatch)
