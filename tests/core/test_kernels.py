"""PyTorch's private kernels, and the fallback to its public ones."""

from unittest.mock import Mock

import pytest
import torch
from torch.nn import functional as F

from saco.core import kernels


@pytest.mark.parametrize("fault", [None, "missing", "incorrect"])
@torch.no_grad()
def test_linear_falls_back_to_public_kernels(monkeypatch, fault):
    faulty_kernels = {"missing": Mock(side_effect=AttributeError), "incorrect": lambda x, weight, *_: x @ weight.T}
    if fault:
        monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", faulty_kernels[fault])
    monkeypatch.setattr(kernels, "has_private_kernels", kernels.has_private_kernels.__wrapped__)
    x, layer = torch.randn(3, 8), torch.nn.Linear(8, 5)
    output = kernels.linear(x, layer.weight, layer.bias, "gelu")
    assert torch.allclose(output, F.gelu(layer(x), approximate="tanh"), atol=1e-5)
    assert kernels.has_private_kernels(x.device, x.dtype) == (fault is None)
