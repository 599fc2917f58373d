"""A fake GPU: tensors stay on the CPU, but report a CUDA device and reject the operations that CUDA tensors reject.

It exercises the GPU code paths and detects tensors on the wrong device. It does not test CUDA kernels.
"""

from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from saco.core import devices, fusing
from saco.methods.finetuning import tuning

FAKE_DEVICE = torch.device("cuda", 0)
CROSS_DEVICE_FUNCTIONS = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__deepcopy__"}


def _is_cuda_device(value):
    return isinstance(value, str | torch.device) and str(value).split(":")[0] == "cuda"


def _is_on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "is_on_gpu", False)


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _emulate_cuda_call(function, arguments, options):
    if function is torch._addmm_activation:
        return F.gelu(torch.addmm(*arguments), approximate="tanh")
    if function is torch.bmm and len(arguments) == 3:
        return arguments[0].float() @ arguments[1].float()
    return function(*arguments, **options)


class _FakeGpuMode(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.called_functions = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = function.__name__, options or {}
        if name == "__get__" and _is_on_gpu(arguments[0]):
            properties = {"device": FAKE_DEVICE, "is_cuda": True, "is_cpu": False}
            if getattr(function.__self__, "__name__", None) in properties:
                return properties[function.__self__.__name__]
        if name == "pin_memory":
            return arguments[0]
        if name in ("_parse_to", "device"):
            return function(*arguments, **options)
        tensors = _list_tensors((arguments, options))
        is_on_gpu = any(map(_is_on_gpu, tensors))
        if name in ("to", "cpu") or options.get("device") is not None:
            return self._move_to_device(function, arguments, options, tensors)
        if is_on_gpu:
            self.called_functions.add(name)
            self._check_devices(name, arguments, tensors)
        result = _emulate_cuda_call(function, arguments, options)
        for tensor in _list_tensors(result) if is_on_gpu else ():
            if not any(tensor.untyped_storage() is argument.untyped_storage() for argument in tensors):
                tensor.untyped_storage().is_on_gpu = True
        return result

    def _check_devices(self, name, arguments, tensors):
        assert name not in ("numpy", "__array__"), "a tensor on the GPU is converted to an array"
        assert not name.endswith("_pointwise"), "oneDNN received a tensor on the GPU"
        if name in ("__getitem__", "__setitem__") and _is_on_gpu(arguments[0]):
            tensors = _list_tensors(arguments[2:])  # an index may be on the CPU
        cpu_tensors = [tensor for tensor in tensors if tensor.ndim and not _is_on_gpu(tensor)]
        assert name in CROSS_DEVICE_FUNCTIONS or not cpu_tensors, f"{name} mixes GPU and CPU tensors"

    def _move_to_device(self, function, arguments, options, tensors):
        devices_named = [leaf for leaf in (*arguments, options.get("device")) if isinstance(leaf, str | torch.device)]
        targets_gpu = (
            _is_cuda_device(devices_named[0])
            if devices_named
            else function.__name__ == "to" and _is_on_gpu(tensors[-1])
        )
        arguments, options = tree_map(lambda leaf: "cpu" if _is_cuda_device(leaf) else leaf, (arguments, options))
        result = function(*arguments, **options)
        if isinstance(result, torch.Tensor) and _is_on_gpu(result) != targets_gpu:
            shares_storage = any(result.untyped_storage() is argument.untyped_storage() for argument in tensors)
            result = result.clone() if shares_storage else result
            result.untyped_storage().is_on_gpu = targets_gpu
        return result


class _TorchOnCpu:
    """Replaces `torch` for the two classes that take a device name, which a function mode cannot intercept."""

    def __getattr__(self, name):
        attribute = getattr(torch, name)
        if name in ("Generator", "autocast"):
            return lambda _, *arguments, **options: attribute("cpu", *arguments, **options)
        return attribute


@contextmanager
def fake_gpu(capability=(9, 0), gigabytes=80):
    """Yield the set of names of the torch functions that received a tensor on the GPU."""
    return_values = {
        "empty_cache": None,
        "device_count": 1,
        "get_device_name": "fake GPU",
        "get_device_capability": capability,
        "get_device_properties": SimpleNamespace(total_memory=gigabytes * 2**30),
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
    }
    with ExitStack() as stack:
        for name, return_value in return_values.items():
            stack.enter_context(
                patch.object(torch.cuda, name, partial(lambda return_value, *_: return_value, return_value))
            )
        stack.enter_context(patch.object(devices, "_diagnose_missing_gpu", lambda: None))
        stack.enter_context(patch.object(fusing, "FUSED_DEVICE_TYPES", set()))
        stack.enter_context(patch.object(tuning, "torch", _TorchOnCpu()))
        yield stack.enter_context(_FakeGpuMode()).called_functions
