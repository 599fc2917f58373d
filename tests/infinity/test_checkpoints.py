"""Loading the official checkpoint formats, and rejecting invalid files."""

import re
from collections import OrderedDict

import pytest
import torch
from support.tiny import write_model

import saco
from saco import SacoError
from saco.core.weights import compute_weights_fingerprint


@pytest.fixture
def model_directory(tmp_path):
    return write_model(tmp_path / "a model")


def modify_checkpoint(path, change):
    torch.save(change(torch.load(path)), path)


@pytest.mark.parametrize(
    ("file", "change", "key"),
    [
        (
            "infinity.pth",
            lambda weights: {key: value for key, value in weights.items() if key != "head.bias"},
            "head.bias",
        ),
        ("infinity.pth", lambda weights: weights | {"pos_start": torch.zeros(3)}, "pos_start"),
        ("infinity.pth", lambda weights: weights | {"extra.weight": torch.zeros(3)}, "extra.weight"),
        ("infinity.pth", lambda weights: weights | {"head.bias": "text"}, "head.bias"),
        (
            "vae.pth",
            lambda weights: {"vae": weights["vae"] | {"decoder.conv_in.conv.bias": torch.zeros(3)}},
            "decoder.conv_in",
        ),
    ],
)
def test_an_invalid_checkpoint_is_named_with_its_key(model_directory, file, change, key):
    modify_checkpoint(model_directory / file, change)
    with pytest.raises(SacoError, match=f"{file}.*{key}"):
        saco.load(model_directory)


@pytest.mark.parametrize("kept_byte_count", [0, 1, 100, 5000, -10])
def test_a_truncated_file_is_named(model_directory, kept_byte_count):
    (model_directory / "vae.pth").write_bytes((model_directory / "vae.pth").read_bytes()[:kept_byte_count])
    with pytest.raises(SacoError, match=r"vae\.pth"):
        saco.load(model_directory)


def test_alternative_official_key_names_load_the_same_model(model_directory, tiny):
    def to_trainer_checkpoint(weights):
        parameters = {key: value for key, value in weights.items() if "zero_k_bias" not in key}
        return {"trainer": {"gpt_fsdp": parameters | {"lvl_1L": torch.zeros(1, dtype=torch.long)}}, "epoch": 3}

    modify_checkpoint(model_directory / "infinity.pth", to_trainer_checkpoint)
    modify_checkpoint(
        model_directory / "vae.pth",
        lambda weights: {
            "vae": {re.sub(r"\.(conv|norm)(\.\w+)$", r"\2", key): value for key, value in weights["vae"].items()}
        },
    )
    assert saco.load(model_directory).identity == saco.load(model_directory, precision="bf16").identity == tiny.identity


@pytest.mark.parametrize("key", ["gpt_wo_ddp", "gpt_fsdp"])
def test_a_checkpoint_of_the_official_trainer_loads_as_a_model_and_as_tuned_weights(model_directory, tiny, key):
    """The layout of the trainer's state_dict(), with zero=0 and with FSDP."""
    weights = torch.load(model_directory / "infinity.pth") | {"lvl_1L": torch.zeros(1, dtype=torch.long)}
    trainer = {
        "config": {"dynamic_resolution_h_w": {1.0: {"1M": {"pixel": (16, 16), "scales": [(1, 1, 1)]}}}, "prog_it": 0},
        "vae_local": torch.load(model_directory / "vae.pth")["vae"],
        "gpt_ema_for_vis": {name: 2 * value for name, value in weights.items()},
        key: weights,
        "gpt_opt": {"optimizer": {"state": {0: {"step": torch.ones(())}}, "param_groups": [{"betas": (0.9, 0.97)}]}},
    }
    torch.save(
        {"args": OrderedDict(zero=0), "epoch": 1, "trainer": trainer, "milestones": None},
        model_directory / "infinity.pth",
    )
    assert saco.load(model_directory).identity == tiny.identity
    tuned = saco.Checkpoint(model_directory / "infinity.pth").build_transformer(tiny.backbone)
    assert compute_weights_fingerprint(tuned) == compute_weights_fingerprint(tiny.backbone.transformer)


def test_training_only_weights_in_a_vae_checkpoint_are_ignored(model_directory, tiny):
    training_weights = {"perceptual_model.net.slice1.0.weight": torch.zeros(4), "logvar": torch.zeros(())}
    modify_checkpoint(model_directory / "vae.pth", lambda file: {"vae": file["vae"] | training_weights, "step": 3})
    assert saco.load(model_directory).identity == tiny.identity
    modify_checkpoint(
        model_directory / "vae.pth", lambda file: {"vae": file["vae"] | {"decoder.extra.weight": torch.zeros(4)}}
    )
    with pytest.raises(SacoError, match=r"unknown key decoder\.extra"):
        saco.load(model_directory)


def test_nan_weights_stop_generation(model_directory):
    modify_checkpoint(
        model_directory / "infinity.pth", lambda weights: weights | {"head.bias": weights["head.bias"] * torch.nan}
    )
    with pytest.raises(SacoError, match="not finite"):
        saco.load(model_directory).generate(["a robot"])
