"""Winograd's convolution against PyTorch's direct one."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn

from saco.core.winograd import WinogradConv2d, select_convolution


@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9), st.integers(1, 70), st.integers(1, 70))
@example(3, 2, 1, 70, 69)  # several chunks, the last of them shorter
@example(3, 2, 1, 3, 900)  # more chunks than rows of tiles
@torch.no_grad()
def test_output_equals_the_direct_convolution(batch_size, input_channels, output_channels, height, width):
    torch.manual_seed(0)
    layer = nn.Conv2d(input_channels, output_channels, 3, padding=1)
    images = torch.randn(batch_size, input_channels, height, width)
    torch.testing.assert_close(WinogradConv2d(layer)(images), layer(images), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"in_channels": 3},
        {"kernel_size": 5},
        {"padding": 0},
        {"stride": 2},
        {"dilation": 2},
        {"groups": 2},
        {"bias": False},
        {"padding_mode": "reflect"},
        {"dtype": torch.bfloat16},
        {"device": "meta"},
    ],
    ids=str,
)
def test_only_supported_layers_are_replaced(options):
    supported = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    assert isinstance(select_convolution(nn.Conv2d(**supported)), WinogradConv2d)
    layer = nn.Conv2d(**supported | options)
    assert select_convolution(layer) is layer
