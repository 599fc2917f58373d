"""Loads Infinity's checkpoints strictly: a missing key, an unknown key or a wrong shape is an error."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from saco.core.errors import SacoError
from saco.core.weights import read_weights
from saco.infinity.transformer import Transformer, TransformerShape
from saco.infinity.vae import Vae, VaeShape

# Constant tables that the official code stores and this implementation computes.
_CONSTANT_KEYS = re.compile(r"lvl_1L|attn_bias_for_masking|Infinity_(in)?visible_(kv|q)len|quantizer?\.lfq\.mask")
# The prefixes that data-parallel, compiled and sharded training add to keys.
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.")
# The weights that use the model's precision. All others stay in fp32.
_LOW_PRECISION_TRANSFORMER_KEYS = re.compile(r"block_chunks.*\.(mat_\w+|proj|fc\d)\.")
_LOW_PRECISION_VAE_KEYS = re.compile(r"decoder.*\.conv\.\w+$")


def _read_transformer_weights(path: Path) -> dict[str, Tensor]:
    """Read a state dict or a checkpoint. The official trainer writes `gpt_wo_ddp` if zero=0, else `gpt_fsdp`."""
    weights = read_weights(path, "trainer", "gpt_fsdp", "gpt_wo_ddp", "state_dict")
    unwrapped = {_WRAPPER_PREFIXES.sub("", key): value for key, value in weights.items()}
    return {key: value for key, value in unwrapped.items() if not _CONSTANT_KEYS.fullmatch(key)}


def check_weights(expected: Mapping[str, Tensor], actual: Mapping[str, Any], path: Path) -> None:
    """Raise `SacoError` unless `actual` has exactly the keys and shapes of `expected`, as floating-point tensors."""
    for key, expected_tensor in expected.items():
        if key not in actual:
            raise SacoError(f"{path} lacks the key {key}. It may belong to another model.")
        if not (isinstance(actual[key], Tensor) and actual[key].is_floating_point()):
            raise SacoError(f"In {path}, {key} is not a floating-point tensor.")
        if actual[key].shape != expected_tensor.shape:
            raise SacoError(
                f"In {path}, {key} has shape {list(actual[key].shape)}, expected {list(expected_tensor.shape)}."
            )
    if unknown_keys := actual.keys() - expected.keys():
        raise SacoError(f"{path} has the unknown key {min(unknown_keys)}. It may belong to another model.")


def _assign_weights(
    module: nn.Module,
    weights: Mapping[str, Tensor],
    device: torch.device,
    dtype: torch.dtype,
    low_precision_keys: re.Pattern[str],
) -> None:
    """Assign `weights` to `module` and freeze it. Keys that match `low_precision_keys` use `dtype`, others fp32."""
    converted = {}
    for key, tensor in weights.items():
        memory_format = torch.channels_last if key.endswith("conv.weight") else torch.contiguous_format
        tensor_dtype = dtype if low_precision_keys.match(key) else torch.float32
        converted[key] = tensor.to(device, tensor_dtype, memory_format=memory_format)
    module.load_state_dict(converted, assign=True)
    module.eval().requires_grad_(False)


def assign_transformer_weights(
    transformer: Transformer, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> None:
    _assign_weights(transformer, weights, device, dtype, _LOW_PRECISION_TRANSFORMER_KEYS)


def assign_vae_weights(vae: Vae, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
    _assign_weights(vae, weights, device, dtype, _LOW_PRECISION_VAE_KEYS)


def load_transformer(path: Path, shape: TransformerShape, device: torch.device, dtype: torch.dtype) -> Transformer:
    with torch.device("meta"):
        transformer = Transformer(shape)
    expected = transformer.state_dict()
    zero_biases = {key: torch.zeros(tensor.shape) for key, tensor in expected.items() if key.endswith("zero_k_bias")}
    weights = zero_biases | _read_transformer_weights(path)
    check_weights(expected, weights, path)
    assign_transformer_weights(transformer, weights, device, dtype)
    return transformer


def load_tuned_transformer(path: Path, base: Transformer) -> Transformer:
    """Return a copy of `base` with the weights in `path`, which may contain only the tuned ones."""
    tuned_weights = _read_transformer_weights(path)
    base_weights = base.state_dict()
    check_weights({key: tensor for key, tensor in base_weights.items() if key in tuned_weights}, tuned_weights, path)
    if not tuned_weights:
        raise SacoError(f"{path} contains no named weights.")
    return copy_with_weights(base, {key: tensor.to(base_weights[key]) for key, tensor in tuned_weights.items()})


def copy_with_weights(base: Transformer, weights: Mapping[str, Tensor]) -> Transformer:
    """Return a transformer that has `weights`, and shares all other tensors with `base`."""
    with torch.device("meta"):
        transformer = Transformer(base.shape)
    transformer.load_state_dict({**base.state_dict(), **weights}, assign=True)
    return transformer.eval().requires_grad_(False)


def load_vae(path: Path, shape: VaeShape, device: torch.device, dtype: torch.dtype) -> Vae:
    with torch.device("meta"):
        vae = Vae(shape)
    expected = vae.state_dict()
    # Some files omit the inner module from their keys: conv1.weight instead of conv1.conv.weight.
    full_keys = {re.sub(r"\.(conv|norm)(\.\w+)$", r"\2", key): key for key in expected}
    weights = {
        full_keys.get(key, key): tensor
        for key, tensor in read_weights(path, "vae").items()
        if key.startswith(("encoder.", "decoder."))  # other keys, such as perceptual_model.*, serve only training
    }
    check_weights(expected, weights, path)
    assign_vae_weights(vae, weights, device, dtype)
    return vae
