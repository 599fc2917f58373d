"""Reads and fingerprints network weights. No code that a weight file contains is ever executed."""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from saco.core.errors import SacoError

SHARD_INDEX = "model.safetensors.index.json"
FINGERPRINT_VALUES_PER_TENSOR = 256


def _read_checkpoint(path: Path) -> Any:
    try:
        if path.is_dir():
            shard_names = sorted(set(json.loads((path / SHARD_INDEX).read_bytes())["weight_map"].values()))
            return {key: value for name in shard_names for key, value in _read_checkpoint(path / name).items()}
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except SacoError:
        raise
    except FileNotFoundError as error:
        raise SacoError(f"The weight file {error.filename or path} is missing.") from error
    except pickle.UnpicklingError as error:
        raise SacoError(f"{path} is corrupt, or contains Python objects, which are never loaded.") from error
    except (SafetensorError, RuntimeError, ValueError, LookupError, EOFError, OSError) as error:
        raise SacoError(f"{path} is truncated or is not a weight file. Download it again.") from error


def read_weights(path: Path, *nested_keys: str) -> dict[str, Tensor]:
    """Return the tensors of a file or a directory of shards, after descending into each of `nested_keys` it has."""
    checkpoint = _read_checkpoint(path)
    for key in nested_keys:
        if isinstance(checkpoint, Mapping):
            checkpoint = checkpoint.get(key, checkpoint)
    if not isinstance(checkpoint, Mapping):
        raise SacoError(f"{path} contains no named weights.")
    return {str(key): value for key, value in checkpoint.items()}


def compute_weights_fingerprint(*modules: nn.Module, dtype: torch.dtype = torch.bfloat16) -> str:
    """Return a hash that identifies the weights of `modules`, regardless of file format, device and precision.

    It takes milliseconds, since it samples evenly spaced values of each tensor. They are rounded to `dtype`, which
    must be the lowest precision that the weights run in.
    """
    digest = hashlib.sha256()
    for module in modules:
        for key, tensor in sorted(module.state_dict().items()):
            odd_stride = (tensor.numel() // FINGERPRINT_VALUES_PER_TENSOR) | 1
            sample = tensor.flatten()[::odd_stride]
            digest.update(key.encode() + sample.to(dtype).float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
