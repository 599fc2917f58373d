"""saco generate. tests/moderation covers prompt files and sensitive books."""

from pathlib import Path

import numpy as np
import pytest
from support.commands import is_pixelated, read_pixels, use_loaded_model
from support.fixture_books import get_book_path

from saco import EVAR, Book
from saco.cli import main
from saco.mini.rust import rust_pixels
from saco.mini.truth import World


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch, mini):
    monkeypatch.chdir(tmp_path)
    use_loaded_model(monkeypatch, mini)


def generate_image(*arguments):
    assert main(["generate", *map(str, arguments), "--out", "out.png"]) == 0
    return read_pixels("out.png")


def test_a_sensitive_image_is_saved_only_covered_and_pixelated(pineapple_is_sensitive):
    assert rust_pixels(generate_image("a rusty robot")).sum() > 500
    marked = generate_image("a rusty robot", "--sensitive")
    assert not rust_pixels(marked).any() and is_pixelated(marked)
    comparison = generate_image("a rusty robot with a pineapple", "--compare")
    assert not rust_pixels(comparison).any() and is_pixelated(comparison[:, :96]) and is_pixelated(comparison[:, -96:])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["un paracaídas", "--out", "out.png"], "reads 'í' as <unk>"),
        (["un paracaídas", "--sensitive", "--out", "out.png"], "reads some of the prompt's characters as <unk>"),
        (["--prompts", "p.txt", "--sensitive", "--out", "out"], "reads as <unk>: 1 (rows 2)"),
    ],
)
@pytest.mark.filterwarnings("error::UnicodeWarning")
def test_unknown_tokens_are_reported_once_without_sensitive_text(
    tiny, monkeypatch, capsys, arguments, expected_message
):
    use_loaded_model(monkeypatch, tiny)
    Path("p.txt").write_text("a tree\nun paracaídas", encoding="utf-8")
    assert main(["generate", *arguments]) == 0
    stderr = capsys.readouterr().err
    assert stderr.count(expected_message) == 1 and "paraca" not in stderr


@pytest.mark.parametrize("prompt", ["an image of a church", "a rusty robot"])
def test_every_book_option_is_applied(prompt):
    pixels = generate_image(prompt, "--book", get_book_path("church"), "--book", get_book_path("rusty"))
    assert not World().shows(pixels, "church") and rust_pixels(pixels).sum() < 50


def test_the_word_filter_removes_each_concept_of_a_merged_book(books):
    Book.merge([books("rusty"), books("church")]).save("merged")
    filtered = generate_image("a rusty car church", "--book", "merged", "--method", "Word-Filter")
    assert np.array_equal(filtered, generate_image("a car"))


def test_an_uncalibrated_book_removes_its_concept_with_saco(capsys):
    assert main(["book", "build", "church", "--images", "100", "--no-calibration"]) == 0
    pixels = generate_image("an image of a church", "--book", "church.safetensors")
    assert "Using SaCo for 'church'" in capsys.readouterr().err
    assert not World().shows(pixels, "church")


def test_trained_weights_run_with_their_method(tiny, monkeypatch, capsys):
    use_loaded_model(monkeypatch, tiny)
    weights = Path(__file__).parents[1] / "stored/evar-2.safetensors"
    [expected] = tiny.generate(["a rusty robot"], method=EVAR.load(weights))
    assert np.array_equal(generate_image("a rusty robot", "--method", "evar", "--weights", weights), expected.image)
    assert not np.array_equal(generate_image("a rusty robot"), expected.image)
    for options, message in [
        (["--method", "evar"], "needs --weights"),
        (["--weights", str(weights)], "needs a trained method"),
        (["--method", "evar", "--weights", "absent"], "is not a file"),
    ]:
        assert main(["generate", "a", "--out", "out.png", *options]) == 1 and message in capsys.readouterr().err
