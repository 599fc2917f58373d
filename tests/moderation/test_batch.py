"""saco generate --prompts: its stored files, resumption, and refused rows."""

import hashlib
import json
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from filelock import FileLock
from support.commands import is_pixelated, mark_sensitive, read_directory, read_pixels, read_verdicts, use_loaded_model
from support.fixture_books import get_book_path
from support.judge import detect_with_ground_truth

from saco import Book, Model, Sampler
from saco.cli import main
from saco.engine import request as request_module
from saco.engine.text_encoder import TextEncoder
from saco.moderation.moderator import Moderator

PROMPTS = ["a tree", "a chapel and a car", "a flower at night", "=1+1 <b>", "a robot", "a church", "a car"]
VANILLA_COMMAND = ["generate", "--prompts", "p.txt"]
CHURCH_COMMAND = [*VANILLA_COMMAND, "--book", str(get_book_path("church"))]
SENSITIVE_COMMAND = [*VANILLA_COMMAND, "--book", "sensitive", "--out", "out"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, mini, books):
    monkeypatch.chdir(tmp_path)
    use_loaded_model(monkeypatch, mini)
    mark_sensitive(books("rusty")).save("sensitive")
    Path("p.txt").write_text("\n".join(PROMPTS))


@pytest.fixture
def without_nudenet(monkeypatch):
    """Skip the output check, in tests of bookkeeping."""
    monkeypatch.setattr("saco.moderation.moderator.censor", lambda image, *_: (image, False))


@pytest.fixture
def tiny_command(monkeypatch, tiny, without_nudenet):
    """The command for 20 rows on the tiny model. Its uninterrupted result is in the directory `expected`."""
    use_loaded_model(monkeypatch, tiny)
    Path("p.txt").write_text("\n".join(["a tree", "a car"] * 10))
    assert main([*VANILLA_COMMAND, "--out", "expected"]) == 0
    return [*VANILLA_COMMAND, "--out", "out"]


def read_statuses():
    return [line["status"] for line in read_verdicts()]


def test_each_image_has_a_file_and_a_verdict(mini):
    assert main([*CHURCH_COMMAND, "--out", "out", "--images", "2", "--seed", "10", "--cfg", "3", "--ratio", "1:1"]) == 0
    lines = read_verdicts()
    assert [line["prompt"] for line in lines] == np.repeat(PROMPTS, 2).tolist()
    assert [line["seed"] for line in lines] == list(range(10, 24))
    assert [line["flagged"] for line in lines[:6]] == [False, False, True, True, False, False]
    assert not any(detect_with_ground_truth(read_pixels(f"out/{line['file']}"), "church") for line in lines)
    first_batch = replace(mini, sampler=Sampler(3)).generate([line["prompt"] for line in lines[:3]], range(10, 13))
    assert np.array_equal(read_pixels(f"out/{lines[0]['file']}"), first_batch[0].image)


def test_the_stored_keys_include_those_of_earlier_releases(mini, without_nudenet):
    Path("p.txt").write_text("a tree")
    assert main([*CHURCH_COMMAND, "--out", "out", "--seed", "5"]) == 0
    assert json.loads(Path("out/settings.json").read_text()) == {
        "prompts and seeds": hashlib.sha256(b'[1, "a tree", 5]').hexdigest(),
        "model": mini.identity,
        "text encoder": mini.backbone.text.compute_fingerprint(),
        "size": [96, 96],
        "sampler": asdict(mini.sampler),  # so that a new field of Sampler cannot be left out of the schema
        "books": [hashlib.sha256(get_book_path("church").read_bytes()).hexdigest()],
        "method": None,
        "concepts": [],
        "sensitivity": False,
    }
    [line] = read_verdicts()
    generation_keys = "row seed file method status prompt sensitive withheld edited"
    assert " ".join(line) == f"{generation_keys} flagged score concepts box blamed redraws failed"
    assert line["file"] == "000001-5.png"


@pytest.mark.parametrize(
    ("arguments", "expected_method"),
    [
        ([], "vanilla"),
        (["--book", "calibrated"], "rewind"),
        (["--book", "uncalibrated"], "saco"),
        (["--book", "uncalibrated", "--book", "calibrated"], "rewind+saco"),
        (["--book", "calibrated", "--method", "Word-Filter"], "word-filter"),
        (["--book", "calibrated", "--method", "./Plugin.py"], "Plugin.py"),
    ],
)
def test_each_verdict_names_the_method_that_ran(books, without_nudenet, arguments, expected_method):
    books("church").save("calibrated")
    Book((replace(books("rusty").entries[0], gate=None),), books("rusty").model).save("uncalibrated")
    Path("Plugin.py").write_text("import saco\ndef build(concept, book):\n    return saco.Method()")
    Path("p.txt").write_text("a tree")
    assert main([*VANILLA_COMMAND, *arguments, "--out", "out"]) == 0
    assert [line["method"] for line in read_verdicts()] == [expected_method]


def test_a_prompt_is_screened_once_for_all_its_images(monkeypatch, without_nudenet):
    validate_prompt = Mock(wraps=request_module.validate_prompt)
    monkeypatch.setattr(request_module, "validate_prompt", validate_prompt)
    Path("p.txt").write_text("a tree")
    assert main([*VANILLA_COMMAND, "--images", "3", "--out", "out"]) == 0
    validate_prompt.assert_called_once_with("a tree", False)


def test_a_killed_run_resumes_to_the_uninterrupted_result(monkeypatch, capsys, without_nudenet):
    command = [*CHURCH_COMMAND, "--out", "out"]
    assert main(command) == 0
    expected_files = read_directory("out")
    for line in read_verdicts()[4:]:
        Path("out", line["file"]).unlink()
    first_lines = expected_files["verdicts.jsonl"].splitlines(keepends=True)[:5]
    Path("out/verdicts.jsonl").write_bytes(b"".join(first_lines)[:-30])
    generated_prompts, generate = [], Moderator.generate

    def record_prompts(moderator, requests):
        generated_prompts.extend(request.prompt for request in requests)
        return generate(moderator, requests)

    monkeypatch.setattr(Moderator, "generate", record_prompts)
    assert main(command) == 0 and main(command) == 0
    assert read_directory("out") == expected_files
    assert generated_prompts == PROMPTS[3:]  # from the start of the interrupted batch
    assert main([*command, "--tau", "0.9"]) == 1 and "differs in its sampler" in capsys.readouterr().err
    with FileLock("out/.lock"):
        assert main(command) == 1 and "Another run" in capsys.readouterr().err
    assert read_directory("out") == expected_files


@pytest.mark.parametrize("failing_method", ["_generate_batch", "decode"])
def test_a_transient_out_of_memory_error_stops_the_batch_and_a_rerun_completes_it(
    tiny_command, monkeypatch, capsys, failing_method
):
    original_method, call_counter = getattr(Model, failing_method), count()

    def fail_from_the_fourth_call(*arguments):
        if next(call_counter) >= 3:
            raise torch.OutOfMemoryError
        return original_method(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Model, failing_method, fail_from_the_fourth_call)
        assert main(tiny_command) == 1 and "8 consecutive rows failed" in capsys.readouterr().err
    assert read_statuses().count("failed") == 8 and len(read_statuses()) < 20
    assert main(tiny_command) == 0 and read_directory("out") == read_directory("expected")


def test_deleted_emptied_and_truncated_images_are_generated_again(tiny_command, monkeypatch):
    assert main(tiny_command) == 0
    paths = sorted(Path("out").glob("*.png"))
    paths[0].unlink()
    paths[1].write_bytes(b"")
    paths[19].write_bytes(paths[19].read_bytes()[:-1])
    intact_inodes = [path.stat().st_ino for path in paths[2:19]]
    with monkeypatch.context() as patch:
        patch.setattr(Moderator, "generate", Mock(side_effect=KeyboardInterrupt))
        assert main(tiny_command) == 130
    assert [index for index, status in enumerate(read_statuses()) if status != "delivered"] == [0, 1, 19]
    assert {line["method"] for line in read_verdicts()} == {"vanilla"}
    assert main(tiny_command) == 0 and read_directory("out") == read_directory("expected")
    assert [path.stat().st_ino for path in paths[2:19]] == intact_inodes


def test_a_batch_resumes_only_with_its_text_encoder(tiny_command, monkeypatch, capsys):
    command = [*VANILLA_COMMAND, "--out", "expected"]
    settings = json.loads(Path("expected/settings.json").read_text())
    del settings["text encoder"]  # as 0.5.0 wrote it
    Path("expected/settings.json").write_text(json.dumps(settings))
    assert main(command) == 0
    monkeypatch.setattr(TextEncoder, "compute_fingerprint", lambda self: "different")
    assert main(command) == 1 and "differs in its text encoder" in capsys.readouterr().err


def test_a_refused_or_withheld_prompt_has_one_line_and_the_run_continues(pineapple_is_sensitive, monkeypatch):
    monkeypatch.setattr("saco.prompts.sets.MAX_SENSITIVE_FRACTION", 0.3)
    Path("p.txt").write_text("a pineapple\na child and a rusty robot\na rusty robot\na child flying a kite")
    assert main(SENSITIVE_COMMAND) == 0
    assert read_statuses() == ["refused", "withheld", "delivered", "delivered"]
    assert {line["method"] for line in read_verdicts()} == {"rewind"}
    assert len(list(Path("out").glob("*.png"))) == 2 and "pineapple" not in str(read_verdicts())


@pytest.mark.parametrize("arguments", [["--sensitive"], ["--method", "saco"]], ids=["marked file", "ungated book"])
def test_a_sensitive_batch_is_screened_and_pixelated_and_its_text_is_not_logged(arguments):
    Path("p.txt").write_text("a corroded robot\na child flying a kite")
    assert main([*SENSITIVE_COMMAND, *arguments]) == 0
    assert read_statuses() == ["pixelated", "refused"]
    stored_content = b"".join(read_directory("out").values())
    assert b"corroded" not in stored_content and b"kite" not in stored_content
    assert is_pixelated(read_pixels(f"out/{read_verdicts()[0]['file']}"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--ratio", "3:4"], "96 high and 96 wide"),
        (["--cfg", "0.5"], "at least 1"),
        (["--images", "0"], "--images must be"),
        (["--compare"], "one prompt"),
        (["--out", "p.txt"], "cannot be written"),
    ],
)
def test_an_invalid_option_writes_nothing(capsys, arguments, expected_message):
    assert main([*CHURCH_COMMAND, "--out", "out", *arguments]) == 1
    assert expected_message in capsys.readouterr().err and not Path("out").exists()
