"""The values that a job resolves on its machine."""

import hashlib

import pytest
import torch
from huggingface_hub import constants

from saco.core import devices
from saco.study.execution.hardware import resolve_on_this_machine


@pytest.mark.parametrize(("dtype", "expected"), [(torch.bfloat16, "bf16"), (torch.float32, "fp32")])
def test_fastest_is_recorded_as_the_precision_that_ran(monkeypatch, dtype, expected):
    monkeypatch.setattr(devices, "select_fastest_dtype", lambda device: dtype)
    scorers = {"clip": {"precision": "fastest"}, "lpips": {"precision": "fastest"}}
    runtime = resolve_on_this_machine({"scorers": scorers, "device": "cpu"}).runtime
    assert runtime["scorers.clip.precision"] == runtime["scorers.lpips.precision"] == expected


def test_each_hub_model_is_recorded_by_revision_and_compared_by_its_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repositories = ["FoundationVision/Infinity", "google/flan-t5-xl", "timm/vit_base_patch32_clip_224.openai"]

    def resolve_at(revision, weights):
        for repository in repositories:
            directory = tmp_path / f"models--{repository.replace('/', '--')}"
            (directory / "snapshots" / revision).mkdir(parents=True)
            (directory / "snapshots" / revision / "model.safetensors").write_bytes(weights)
            (directory / "snapshots" / revision / "README.md").write_text(revision)
            (directory / "refs").mkdir(exist_ok=True)
            (directory / "refs/main").write_text(revision)
        return resolve_on_this_machine({"backbone": {"source": "infinity-2b", "device": "cpu"}, "scorers": {}})

    first, new_readme, new_weights = resolve_at("a", b"old"), resolve_at("b", b"old"), resolve_at("c", b"new")
    assert new_readme.hub_revisions == dict.fromkeys(repositories, "b") and first.runtime == new_readme.runtime
    digests = {new_weights.runtime[f"{repository}/model.safetensors"] for repository in repositories}
    assert digests == {hashlib.sha256(b"new").hexdigest()}
