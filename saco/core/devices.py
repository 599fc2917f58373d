"""Selects a device and a precision that this machine supports."""

import warnings

import torch

from saco.core.errors import SacoError
from saco.core.kernels import has_private_kernels

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MIN_DRIVER_VERSIONS = {"12": 525, "13": 580}  # by CUDA major version
MIN_BF16_COMPUTE_CAPABILITY = 8


def _diagnose_missing_gpu() -> str | None:
    """Return why PyTorch cannot use a GPU, or None if it can."""
    if torch.version.cuda is None and torch.version.hip is None and not torch.cuda.device_count():
        return f"PyTorch {torch.__version__} is a build for CPUs only. Install a CUDA build."
    # PyTorch reports an outdated driver only as a warning.
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return None
    sentences = ["PyTorch detects no usable GPU."]
    if caught_warnings:
        sentences.append(f"It reports: {str(caught_warnings[0].message).split('. ')[0]}.")
    min_version = MIN_DRIVER_VERSIONS.get(str(torch.version.cuda).split(".")[0])
    driver = f"NVIDIA driver {min_version} or later" if min_version else "a matching NVIDIA driver"
    sentences.append(f"This build is for CUDA {torch.version.cuda}, which needs {driver} (nvidia-smi shows yours).")
    sentences.append("Update the driver, or install a PyTorch built for an older CUDA.")
    return " ".join(sentences)


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the device `name` after checking that it exists. The default is a GPU if there is one."""
    unsupported_message = f"device must be 'cpu', 'cuda' or 'cuda:N', got {name!r}."
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError) as error:
        raise SacoError(unsupported_message) from error
    if device.type == "cpu":
        return device
    if device.type != "cuda":
        raise SacoError(unsupported_message)
    if cause := _diagnose_missing_gpu():
        raise SacoError(f"There is no device {device}. {cause} To run without a GPU, set the device to cpu.")
    if (device.index or 0) >= torch.cuda.device_count():
        raise SacoError(f"There is no device {device}: PyTorch detects {torch.cuda.device_count()} GPUs.")
    return device


def select_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    """Return the dtype of `precision`. The default is bf16 on a GPU that supports it, and fp32 otherwise."""
    is_gpu = device.type == "cuda"
    gpu_supports_bf16 = is_gpu and torch.cuda.get_device_capability(device)[0] >= MIN_BF16_COMPUTE_CAPABILITY
    precision = precision or ("bf16" if gpu_supports_bf16 else "fp32")
    if precision not in DTYPES:
        raise SacoError(f"precision must be {' or '.join(DTYPES)}, got {precision!r}.")
    if precision == "bf16" and is_gpu and not gpu_supports_bf16:
        raise SacoError(f"The {torch.cuda.get_device_name(device)} has no bf16 support. Use precision fp32.")
    return DTYPES[precision]


def select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on a CPU or GPU with native bf16 matrix products, and fp32 otherwise."""
    if device.type == "cpu" and has_private_kernels(device, torch.bfloat16):
        return torch.bfloat16
    return select_dtype(None, device)


def select_scorer_dtype(precision: str | None, device: torch.device) -> torch.dtype:
    """Like `select_dtype`, but also accepts "fastest". The default is fp32, so that scores agree across machines."""
    if precision == "fastest":
        return select_fastest_dtype(device)
    return select_dtype(precision or "fp32", device)


def select_text_encoder_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """Return T5's dtype for a transformer in `dtype`.

    T5's error is ten times larger in bf16 than in fp16, which the official code uses. On a CPU, fp16 is slow.
    """
    return torch.float16 if device.type == "cuda" and dtype != torch.float32 else torch.float32


def get_total_memory(device: torch.device) -> int:
    """Return the memory of a GPU, in bytes."""
    return torch.cuda.get_device_properties(device).total_memory


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queue the copy of a CPU tensor, without waiting for the kernels that the device has not finished."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
