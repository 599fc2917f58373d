"""saco book."""

import json
from pathlib import Path

import pytest
from support.commands import read_pixels
from support.fixture_books import get_book_path

from saco import Book
from saco.books.overlays import OUTLINE_COLOR
from saco.cli import main
from saco.core.stored import read_container
from saco.mini.truth import World

STORED_BOOK_PATH = Path(__file__).parents[1] / "stored" / "book-4-calibrate-5.safetensors"


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_new_concept_is_removed_given_only_its_name(capsys, small_builds):
    assert main(["book", "build", "tree", "--images", "8", "--no-calibration"]) == 0
    assert main(["generate", "a tree", "--book", "tree.safetensors", "--method", "rewind", "--out", "out.png"]) == 1
    suggested_command = capsys.readouterr().err.split("saco ")[-1].split()
    assert main([*suggested_command, "--budget", "0.1"]) == 0
    assert "remains in" in capsys.readouterr().err
    assert main(["generate", "a tree and a car", "--book", "tree.safetensors", "--compare", "--out", "out.png"]) == 0
    baseline, result = read_pixels("out.png")[:, :96], read_pixels("out.png")[:, -96:]
    assert World().shows(baseline, "tree") and not World().shows(result, "tree") and World().shows(result, "car")
    assert (baseline == OUTLINE_COLOR).all(-1).any()


def test_a_merged_book_has_every_concept_and_stays_sensitive(capsys):
    assert (
        main(["book", "build", "rusty", "--subject", "robot", "--images", "4", "--no-calibration", "--sensitive"]) == 0
    )
    assert main(["book", "merge", str(get_book_path("church")), "rusty.safetensors", "--out", "merged"]) == 0
    capsys.readouterr()
    assert main(["book", "info", "merged"]) == 0
    assert [entry["concept"] for entry in json.loads(capsys.readouterr().out)["chapters"]] == ["church", "rusty"]
    assert Book.load("merged").sensitive


def test_info_is_a_short_summary_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert main(["book", "info", str(get_book_path("church"))]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 15 and lines[0].startswith("Book for mini@") and lines[1].startswith("  church: ")


def test_info_prints_every_stored_field(capsys):
    assert main(["book", "info", str(STORED_BOOK_PATH)]) == 0
    [entry] = json.loads(capsys.readouterr().out)["chapters"]
    header, _ = read_container(STORED_BOOK_PATH, "book", 4)
    assert [entry] == header["chapters"] and "word_counts" in entry["gate"]


def test_build_without_out_never_replaces_a_file(capsys):
    Path("church.safetensors").write_text("existing content")
    assert main(["book", "build", "church", "--images", "1"]) == 1
    assert "church.safetensors exists" in capsys.readouterr().err
    assert Path("church.safetensors").read_text() == "existing content"


def test_out_is_checked_before_the_model_loads(capsys):
    Path("file").touch()
    assert main(["book", "build", "church", "--model", "missing", "--out", "file/book"]) == 1
    assert "file/book cannot be written" in capsys.readouterr().err
