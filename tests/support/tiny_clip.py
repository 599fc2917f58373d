"""The fake scorer: a seeded CLIP that loads in milliseconds, for tests that do not depend on the scores' values."""

import json
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import save_file

DIRECTORY_NAME = "tiny-clip"
TINY_CLIP = {"model": f"local-dir:{DIRECTORY_NAME}", "pretrained": None}  # the config's scorers.clip
MODEL_CONFIG = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 32, "patch_size": 16, "width": 16, "head_width": 8, "layers": 1},
    "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 4, "heads": 1, "layers": 1},
}


def write_tiny_clip(working_directory):
    """Write the model where `TINY_CLIP` expects it, unless it exists. Use this for a study in a subprocess."""
    directory = working_directory / DIRECTORY_NAME
    if directory.exists():
        return
    from open_clip import CLIP  # slow to import, and most users of this module need only TINY_CLIP

    directory.mkdir()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        save_file(CLIP(**MODEL_CONFIG).state_dict(), directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps({"model_cfg": MODEL_CONFIG}))


@cache
def load_tiny_clip():
    """Return the model as a `saco.scorers.clip.Clip`, on the CPU."""
    from saco.scorers.clip import Clip

    with tempfile.TemporaryDirectory() as directory:
        write_tiny_clip(Path(directory))
        return Clip(f"local-dir:{Path(directory) / DIRECTORY_NAME}", None, torch.device("cpu"), torch.float32)


def use_tiny_clip(monkeypatch):
    """Replace CLIP by the tiny model in this process, for the `clip` judges and for every `ImageScorer`."""
    monkeypatch.setattr("saco.scorers.classifiers._load_clip", lambda model, device: load_tiny_clip())
    monkeypatch.setattr("saco.study.stages.image_scorer.ImageScorer.clip", property(lambda scorer: load_tiny_clip()))
