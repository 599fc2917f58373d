"""The prompt and the starting latent of an erased region."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from saco.methods.rewind.erasure import EMPTY_SCENE_PROMPT, build_fill_prompt, extend_surroundings


@pytest.mark.parametrize(
    ("prompt", "expected_setting"),
    [
        ("a knife in a kitchen", " in a kitchen"),
        ("A KNIFE ON THE TABLE AND A CAT", " on the table"),
        ("a cat in front of a knife at night, 4k", " at night"),
        ("a fly on a knife in a dark room", " in a dark room"),
        ("a knife next to a cat", ""),
        ("un couteau dans une cuisine", ""),
    ],
)
def test_the_fill_prompt_takes_the_setting_of_the_prompt(prompt, expected_setting):
    assert build_fill_prompt(prompt, ["knife"]) == EMPTY_SCENE_PROMPT + expected_setting


@given(st.lists(st.booleans(), min_size=20, max_size=20))
def test_extending_keeps_the_surroundings_and_leaves_nothing_of_the_region(cells):
    mask = torch.tensor(cells).view(1, 1, 4, 5)
    latents = torch.arange(20.0).view(1, 1, 4, 5)
    extended = extend_surroundings(latents, mask.float())
    assert torch.equal(extended[~mask], latents[~mask])
    if mask.all():
        assert torch.equal(extended, latents)
    else:
        assert torch.isin(extended, latents[~mask]).all()
