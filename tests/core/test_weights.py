"""No loader executes the code in a pickled weight file."""

import os
from pickle import UnpicklingError
from unittest.mock import patch

import pytest
import torch
from support.paper_inputs import write_inception
from support.tiny import write_model
from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3
from transformers import T5Config

import saco
from saco import SacoError
from saco.engine.text_encoder import TextEncoder
from saco.scorers.clip import Clip
from saco.scorers.fid import Inception
from saco.scorers.lpips import Lpips

CPU = torch.device("cpu")


@pytest.fixture
def model_directory(tmp_path):
    return write_model(tmp_path / "a model")


def load_cached_inception(path):
    with patch.object(torch.hub, "get_dir", return_value=str(path.parents[1])):
        Inception(None, CPU)


def load_text_encoder(path):
    T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8).save_pretrained(path.parent)
    return TextEncoder(str(path.parent), CPU)._network


@pytest.mark.parametrize(
    ("file_name", "load_weights"),
    [
        ("infinity.pth", lambda path: saco.load(path.parent)),
        ("vae.pth", lambda path: saco.load(path.parent)),
        ("tuned.pth", lambda path: saco.load(path.parent).generate(["a"], method=saco.Checkpoint(path))),
        ("inception.pth", lambda path: Inception(str(path), CPU)),
        (f"checkpoints/{URL_INCEPTION_V3.rpartition('/')[2]}", load_cached_inception),
        ("clip.pt", lambda path: Clip("ViT-S-32-alt", str(path), CPU, torch.float32)),
        ("vgg.pth", lambda path: Lpips(path).load(CPU, None)),
        ("t5/pytorch_model.bin", load_text_encoder),
    ],
)
def test_no_weight_file_runs_code(model_directory, file_name, load_weights):
    class CreatesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(model_directory / "ran"),)

    (model_directory / file_name).parent.mkdir(exist_ok=True)
    torch.save({"head.bias": CreatesDirectory()}, model_directory / file_name)
    with pytest.raises((SacoError, UnpicklingError), match=r"never loaded|Weights only load failed"):
        load_weights(model_directory / file_name)
    assert not (model_directory / "ran").exists()


def test_inception_uses_the_weights_of_its_file(tmp_path):
    write_inception(tmp_path)
    expected = torch.load(tmp_path / "inception.pth")
    loaded = Inception(str(tmp_path / "inception.pth"), CPU).network.state_dict()
    assert loaded.keys() == expected.keys() and all(torch.equal(loaded[key], expected[key]) for key in expected)
