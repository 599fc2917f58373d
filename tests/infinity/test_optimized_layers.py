"""Compares each algebraically optimized layer with its direct formulation."""

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from saco.infinity.text_attention import AttentionCapture, CrossAttention, FoldedText
from saco.infinity.vae import Upsample

sides, seeds = st.integers(1, 7), st.integers(0, 99)


@given(sides, sides, sides, seeds)
def test_upsample_equals_interpolation_followed_by_convolution(channels, height, width, seed):
    torch.manual_seed(seed)
    layer, x = Upsample(channels), torch.randn(2, channels, height, width)
    assert torch.allclose(layer(x), layer.conv(F.interpolate(x, scale_factor=2)), atol=1e-5)


@given(
    st.integers(1, 3),
    st.lists(st.integers(1, 8), min_size=1, max_size=3),
    st.sampled_from(["probabilities", "scores"]),
    seeds,
)
@torch.no_grad()
def test_a_folded_text_gives_the_same_output_and_attention(heads, lengths, kind, seed):
    torch.manual_seed(seed)
    layer = CrossAttention(16 * heads, heads)
    for parameter in layer.parameters():
        parameter.normal_(std=0.2)
    x, text = torch.randn(len(lengths), 5, 16 * heads), torch.randn(len(lengths), max(lengths), 16 * heads)
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None])[:, None, None]
    folded, folded_capture, direct_capture = (
        layer.prepare_text(text, mask),
        AttentionCapture(kind),
        AttentionCapture(kind),
    )
    assert isinstance(folded, FoldedText)
    assert torch.allclose(
        layer(x, folded, folded_capture), layer(x, layer.project_text(text, mask), direct_capture), atol=1e-4
    )
    assert torch.allclose(*folded_capture.layers, *direct_capture.layers, atol=1e-4)
