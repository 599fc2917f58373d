"""Generating with a third-party checkpoint."""

import pytest
import torch
from safetensors.torch import save_file
from support.tiny import write_model
from support.tokens import have_equal_tokens

import saco
from saco import SacoError


def test_a_checkpoint_can_be_wrapped_or_partial(tiny, tmp_path):
    other_directory = write_model(tmp_path / "other", salt="other")
    weights = torch.load(other_directory / "infinity.pth")
    wrapped_weights = {f"module._orig_mod.{key}": value.double() for key, value in weights.items()}
    torch.save({"state_dict": wrapped_weights}, tmp_path / "wrapped.pth")
    save_file({"head.weight": weights["head.weight"]}, tmp_path / "partial.safetensors")
    [wrapped] = tiny.generate(["a"], method=saco.Checkpoint(tmp_path / "wrapped.pth"))
    [partial] = tiny.generate(["a"], method=saco.Checkpoint(tmp_path / "partial.safetensors"))
    assert have_equal_tokens(wrapped, saco.load(other_directory, device="cpu").generate(["a"])[0])
    assert not have_equal_tokens(partial, wrapped)
    assert not have_equal_tokens(partial, tiny.generate(["a"])[0])


@pytest.mark.parametrize(
    ("weights", "message"),
    [({"lora_A": torch.ones(1)}, "unknown key"), ({"head.bias": torch.ones(1)}, "shape"), ({}, "no named")],
)
def test_an_incompatible_checkpoint_is_rejected(tiny, tmp_path, weights, message):
    torch.save(weights, tmp_path / "invalid.pth")
    with pytest.raises(SacoError, match=message):
        tiny.generate(["a"], method=saco.Checkpoint(tmp_path / "invalid.pth"))
