"""Which images may be delivered unaltered under a sensitive book, and what is logged about them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import is_pixelated, mark_sensitive, read_pixels, use_loaded_model
from support.judge import detect_with_ground_truth

from saco import Book, Method, Rewind
from saco.cli import main
from saco.core.errors import SacoError
from saco.engine.request import GenerationRequest
from saco.moderation.moderator import Moderator
from saco.serving.app import create_app


@pytest.mark.parametrize(
    ("arguments", "expected_pixelation"),
    [
        (["a tree"], [False]),
        (["a corroded robot"], [False]),
        (["a tree", "--compare"], [False, False]),
        (["a corroded robot", "--compare"], [True, False]),
        (["a tree and a pineapple"], [True]),
        (["a tree", "--method", "saco"], [True]),
        (["a tree", "--method", "vanilla"], [True]),
        (["a tree", "--method", "vanilla", "--compare"], [True, True]),
    ],
)
def test_under_a_sensitive_book_only_an_image_that_the_gate_passed_is_unaltered(
    pineapple_is_sensitive, tmp_path, monkeypatch, mini, books, arguments, expected_pixelation
):
    monkeypatch.chdir(tmp_path)
    use_loaded_model(monkeypatch, mini)
    mark_sensitive(books("rusty")).save("sensitive")
    assert main(["generate", *arguments, "--book", "sensitive", "--out", "out.png"]) == 0
    pixels = read_pixels("out.png")
    panels = [pixels[:, left : left + 96] for left in range(0, pixels.shape[1], 100)]
    assert list(map(is_pixelated, panels)) == expected_pixelation
    assert not detect_with_ground_truth(panels[-1].copy(), "rusty")


def test_an_ungated_sensitive_book_makes_every_request_sensitive(mini, books):
    moderator = Moderator(mini, Method(), mark_sensitive(books("rusty")))
    results = moderator.generate([GenerationRequest("a child flying a kite", 0), GenerationRequest("a tree", 0)])
    assert [moderator.check_output(result).status for result in results] == ["refused", "pixelated"]


def test_the_json_of_a_generation_has_its_verdict_and_no_sensitive_text(mini, books):
    [flagged] = mini.generate(["a chapel"], method=Rewind(books("church")))
    [sensitive] = mini.generate(["a chapel"], method=Rewind(books("church")), sensitive=True)
    assert json.loads(flagged.to_json()).items() >= json.loads(flagged.verdict.to_json()).items()
    assert flagged.to_dict()["blamed"] == ["chapel"] and "chapel" not in sensitive.to_json()


@pytest.fixture
def prompt_labelled_book(tmp_path, monkeypatch, mini, books):
    """A study's book whose concept the model could not generate, merged with a valid one and saved as `book`."""
    monkeypatch.chdir(tmp_path)
    use_loaded_model(monkeypatch, mini)
    [entry] = books("church").entries
    calibration = entry.get_calibration()
    calibration = replace(calibration, labels=replace(calibration.labels, from_prompts=True))
    entry = replace(entry, record=replace(entry.record, calibration=calibration))
    Book((*books("rusty").entries, entry), mini.identity).save("book")
    return Book.load("book")


@pytest.mark.parametrize(
    "command",
    [
        "generate tree --out out.png",
        "generate tree --out out.png --method rewind",
        "generate --prompts p.txt --out out",
        "check image.png",
    ],
)
def test_the_command_line_refuses_a_gate_with_labels_from_prompts(prompt_labelled_book, capsys, command):
    Path("p.txt").write_text("a tree")
    assert main([*command.split(), "--book", "book"]) == 1
    stderr = capsys.readouterr().err
    assert "The gate of 'church' cannot moderate" in stderr and "saco book calibrate BOOK" in stderr
    assert not list(Path().glob("out*"))


def test_the_server_refuses_a_gate_with_labels_from_prompts(prompt_labelled_book, mini):
    with pytest.raises(SacoError, match="The gate of 'church' cannot moderate"):
        create_app(mini, prompt_labelled_book)


def test_saco_accepts_a_book_with_labels_from_prompts(prompt_labelled_book):
    assert main(["generate", "a tree", "--book", "book", "--method", "saco", "--out", "out.png"]) == 0
