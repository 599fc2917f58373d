"""Each Triton kernel against its PyTorch reference: on the GPU with --device cuda, else in Triton's interpreter."""

import math
from functools import cache
from unittest.mock import Mock

import pytest
import torch

from saco.core import fusing
from saco.infinity.attention import rotate_and_store
from saco.infinity.text_attention import compute_text_softmax
from saco.infinity.transformer import add_and_normalize
from saco.infinity.vae import apply_group_norm_silu


@pytest.fixture
def kernels(request):
    pytest.importorskip("triton")
    device = torch.device(request.config.getoption("--device"))
    torch.manual_seed(0)
    kernels = fusing.load_kernels(device)
    assert kernels is not None
    with device:
        yield kernels


@pytest.mark.parametrize("shape", [(1, 1, 16), (3, 5, 100)])
@pytest.mark.parametrize(("has_update", "has_gate"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("is_modulated", [False, True])
def test_add_and_normalize(kernels, shape, has_update, has_gate, is_modulated):
    x, update = torch.randn(2, *shape) + 1
    gate, weight, bias = torch.randn(shape[0], 1, 3, shape[2]).unbind(2)
    if not is_modulated:
        weight, bias = torch.randn(2, shape[2])
    arguments = x, update if has_update else None, gate if has_gate else None, weight, bias, 1e-6, torch.float32
    torch.testing.assert_close(kernels.add_and_normalize(*arguments), add_and_normalize.__wrapped__(*arguments))


@pytest.mark.parametrize(("token_count", "heads", "head_size"), [(1, 2, 8), (5, 3, 24)])
def test_rotate_and_store(kernels, token_count, heads, head_size):
    qkv, angles = torch.randn(2, token_count, 3, heads, head_size), torch.randn(token_count, 1, head_size // 2)
    rotation, log_scale = torch.stack((angles.cos(), angles.sin()), -1), torch.linspace(0, 3, heads)
    outputs = []
    for function in (kernels.rotate_and_store, rotate_and_store.__wrapped__):
        kv_cache = torch.zeros(2, 2, token_count + 3, heads, head_size)
        outputs.append((function(qkv, rotation, log_scale, 2.0, *kv_cache[:, :, 2:-1]), kv_cache))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(("text_length", "token_count"), [(2, 1), (33, 70)])
def test_text_softmax(kernels, text_length, token_count):
    products, offsets = 9 * torch.randn(2, 3, text_length, token_count), torch.randn(2, 3, text_length, 1)
    offsets[0, :, -1] = -math.inf
    arguments = products, offsets, 0.3, torch.float32
    torch.testing.assert_close(kernels.compute_text_softmax(*arguments), compute_text_softmax.__wrapped__(*arguments))


@pytest.mark.parametrize(("shape", "groups"), [((2, 12, 5, 7), 3), ((1, 128, 20, 15), 32)])
def test_group_norm_silu(kernels, shape, groups):
    arguments = torch.randn(shape) + 2, groups, *torch.randn(2, shape[1]), 1e-6
    expected = apply_group_norm_silu.__wrapped__(*arguments)
    torch.testing.assert_close(kernels.apply_group_norm_silu(*arguments), expected, atol=2e-5, rtol=1e-5)


def test_without_a_compiler_the_reference_runs_after_one_warning(kernels, monkeypatch, caplog):
    x = torch.randn(1, 1, 4, 1)
    monkeypatch.setattr(kernels, "compute_text_softmax", Mock(side_effect=OSError("Python.h: No such file")))
    monkeypatch.setattr(fusing, "FUSED_DEVICE_TYPES", {x.device.type})
    monkeypatch.setattr(fusing, "load_kernels", cache(fusing.load_kernels.__wrapped__))
    with torch.inference_mode():
        for _ in range(2):
            torch.testing.assert_close(compute_text_softmax(x, x, 1.0, torch.float32), (2 * x).softmax(2))
    assert caplog.text.count("Python.h: No such file") == 1
