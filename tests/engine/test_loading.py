"""`saco.load`: model names, directories, schedules and arguments."""

import json
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from support.tiny import SPEC, write_model

import saco
from saco import SacoError
from saco.engine.model_files import list_local_files
from saco.engine.specs import RELEASED_MODELS
from saco.infinity.schedules import official_schedule
from saco.prompts.background import BackgroundPrompts


@pytest.fixture
def model_directory(tmp_path):
    return write_model(tmp_path / "a model")


def test_a_released_model_loads_from_the_hub_or_a_directory(model_directory, tiny, monkeypatch):
    """The 8B's layout, shards included, at a small size."""
    released_spec = RELEASED_MODELS["infinity-8b"]
    monkeypatch.setitem(
        RELEASED_MODELS,
        released_spec.name,
        replace(
            SPEC,
            name=released_spec.name,
            transformer_file=released_spec.transformer_file,
            vae_file=released_spec.vae_file,
        ),
    )
    weights, shards = torch.load(model_directory / "infinity.pth"), model_directory / released_spec.transformer_file
    names = {key: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, key in enumerate(weights)}
    shards.mkdir()
    for name in set(names.values()):
        save_file({key: weights[key] for key in weights if names[key] == name}, shards / name)
    (shards / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    (model_directory / "vae.pth").rename(model_directory / released_spec.vae_file)
    (model_directory / "model.json").unlink()
    download_requests = []
    monkeypatch.setattr(
        huggingface_hub,
        "snapshot_download",
        lambda repo, allow_patterns: download_requests.append([repo, *allow_patterns]) or model_directory,
    )

    assert (
        saco.load("Infinity-8B").identity
        == saco.load(model_directory).identity
        == tiny.identity.replace("tiny", released_spec.name)
    )
    assert download_requests == [
        ["FoundationVision/Infinity", "infinity_8b_weights", "infinity_8b_weights/*", released_spec.vae_file]
    ]
    (shards / min(names.values())).unlink()
    with pytest.raises(SacoError, match=r"00001-of-00002\.safetensors is missing"):
        saco.load(model_directory)


def test_the_2b_vae_is_found_under_both_names_and_the_wrong_vae_is_rejected(tmp_path):
    (tmp_path / "infinity_2b_reg.pth").touch()
    vae = tmp_path / "infinity_vae_d32.pth"
    vae.touch()
    with pytest.raises(SacoError, match="wrong VAE"):
        list_local_files(tmp_path)
    for name in ("infinity_vae_d32_reg.pth", "infinity_vae_d32reg.pth"):
        vae = vae.rename(tmp_path / name)
        assert vae in list_local_files(tmp_path)


def test_an_unsupported_image_size_is_rejected():
    with pytest.raises(SacoError, match="its own grids"):
        saco.load("mini", schedule=official_schedule("0.06M"))
    with pytest.raises(SacoError, match=r'supports only official_schedule\("1M"'):
        RELEASED_MODELS["infinity-2b"].with_schedule(official_schedule("0.25M"))
    assert RELEASED_MODELS["infinity-2b"].with_schedule(official_schedule("1M", 2)).schedule.grids[-1] == (90, 45)


def test_the_8b_model_samples_as_its_notebooks_do():
    assert [(RELEASED_MODELS[name].cfg, RELEASED_MODELS[name].tau) for name in ("infinity-2b", "infinity-8b")] == [
        (2.5, 0.5),
        (3, 1),
    ]


@pytest.mark.parametrize(
    ("text", "message"), [('{"captions": ["a"', "not valid JSON"), ('{"captions": ["a"]}', "'contexts'")]
)
def test_an_invalid_prompts_file_in_a_model_directory_is_reported(tmp_path, text, message):
    (tmp_path / "prompts.json").write_text(text)
    with pytest.raises(SacoError, match=message):
        BackgroundPrompts.load_for_model(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": "infinity2b"}, "infinity-2b"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"precision": "int8"}, "bf16"),
        ({"device": "mps"}, "'cpu', 'cuda'"),
    ],
)
def test_an_invalid_argument_is_named(options, message):
    with pytest.raises(SacoError, match=message):
        saco.load(**options)
