"""Both models' training, for one step of each stage."""

import pytest
from PIL import Image

import saco
from saco.mini import truth
from saco.mini.training import mini_model, networks, wide_model
from saco.mini.training.networks import TrainingRecipe
from saco.mini.wide import truth as wide_truth
from saco.mini.wide.objects import OBJECTS


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    """Backpropagation in bf16 is slow on a CPU without native support."""
    monkeypatch.setattr(networks, "VAE_BATCH_SIZE", 1)
    monkeypatch.setattr("saco.mini.training.decoder_finetuning.TRAINING_BATCH_SIZE", 1)


def assert_matches_bundled_model(trained_directory, bundled_directory):
    """The files, the spec and the background prompts must be the same, and the weights different."""
    assert {path.name for path in trained_directory.iterdir()} == {path.name for path in bundled_directory.iterdir()}
    for name in ("model.json", "prompts.json"):
        assert (trained_directory / name).read_text() == (bundled_directory / name).read_text()
    assert saco.load(trained_directory, device="cpu").identity != saco.load(bundled_directory, device="cpu").identity


def test_mini_training_writes_the_bundled_files(tmp_path):
    recipe = TrainingRecipe(vae_steps=1, transformer_steps=1, examples=4, compile=False, rounds=((None, 2),))
    mini_model.train(tmp_path / "model", tmp_path, recipe, segmenter_steps=1)
    assert_matches_bundled_model(tmp_path / "model", truth.WEIGHTS_DIRECTORY)
    truth.World(tmp_path / "model")  # raises if the segmenter's weights do not load


def test_wide_training_writes_the_bundled_files(tmp_path, monkeypatch):
    fake_artwork = {
        name: [Image.new("RGBA", (8, 8), (10 * index, 0, 0, 255))] * 3 for index, name in enumerate(OBJECTS)
    }
    monkeypatch.setattr(wide_model, "fetch_artwork", lambda cache_directory: fake_artwork)
    recipe = TrainingRecipe(
        vae_steps=1, transformer_steps=1, examples=4, compile=False, rounds=((3, 2),), polish_examples=2, polish_steps=1
    )
    wide_model.train(tmp_path / "model", tmp_path, recipe, segmenter_steps=1)
    assert_matches_bundled_model(tmp_path / "model", wide_truth.WEIGHTS_DIRECTORY)
    wide_truth.WideGroundTruth(tmp_path / "model")  # raises if either segmenter's weights do not load
