"""The noise, the sampling probabilities and the validation of `Sampler`."""

import numpy as np
import pytest
import torch

import saco
from saco import SacoError, Sampler
from saco.engine.sampler import generate_uniform_noise


def test_noise_is_uniform_and_differs_by_seed_and_scale():
    noise = torch.stack(
        [
            generate_uniform_noise(seed, scale, (40, 40, 32)).flatten()
            for seed, scale in ((1, 2), (2, 1), (2**32 + 1, 2), (1, 3))
        ]
    )
    assert noise.min() >= 0 and noise.max() < 1
    assert (torch.histc(noise, 10) / noise.numel() - 0.1).abs().max() < 0.005
    assert (torch.corrcoef(noise) - torch.eye(4)).abs().max() < 0.02


def test_bit_frequencies_match_the_samplers_probabilities(tiny):
    class ConstantLogits(saco.Method):
        def mix(self, step, logits):
            return torch.tensor([[0, 0.5], [0, 1.8]]).repeat(8, 1).expand_as(logits)

    bit_frequencies = np.mean(
        [image.tokens[-1] for image in tiny.generate(["a"] * 64, method=ConstantLogits(), decode=False)], axis=(0, 1, 2)
    )
    # At tau 0.5 the margins are 1 and 3.6; top-p makes the second certain.
    assert bit_frequencies[::2].mean() == pytest.approx(0.731, abs=0.01) and bit_frequencies[1::2].min() == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cfg": 0.5}, "cfg must be at least 1.*0.5"),
        ({"tau": (1, 0)}, "tau must be above 0"),
        ({"top_p": 1.5}, "top_p must be from 0 to 1, got 1.5"),
        ({"top_k": -1}, "top_k must be at least 0, got -1"),
        ({"cfg": (2, 3)}, "cfg needs one value, or one for each of the 4 scales, got 2"),
    ],
)
def test_an_invalid_setting_is_named_with_its_value(settings, message):
    with pytest.raises(SacoError, match=message):
        Sampler(**settings).get_scale_settings(4)


def test_the_repr_that_books_hash_is_stable():
    assert repr(Sampler()) == "Sampler(cfg=2.5, tau=0.5, top_p=0.97, top_k=0)"
