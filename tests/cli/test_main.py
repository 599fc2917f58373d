"""Option parsing, help and error reporting, and the commands that load no model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from saco import launch
from saco.cli import main

COMMANDS = ["", "generate", "serve", "check", "prompts", "doctor", "export", "score", "run"]
COMMANDS += [f"book {action}" for action in ("build", "calibrate", "audit", "merge", "info")]


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["generate", "a child with a pineapple", "--out", "out.png"], "Refused"),
        (["generate", "a child flying a kite", "--sensitive", "--out", "out.png"], "Refused"),
        (["generate", "a", "--method", "negative", "--concept", "shirt", "--out", "out.png"], "clothing"),
        (["generate", "a", "--method", "rewind", "--out", "out.png"], "--book"),
        (["generate", "a", "--book", "none", "--out", "out.png"], "no book at none"),
        (["generate", "a", "--out", "out.xyz"], ".png"),
        (["generate", "a", "--seed", "-1", "--out", "out.png"], "got -1"),
        (["generate", "a", "--method", "rewnd", "--out", "out.png"], "Choose from checker, "),
        (["generate", "a", "--concept", "tree", "--out", "out.png"], "--concept needs a baseline"),
        (["generate", "a", "--device", "mps", "--out", "out.png"], "'mps'"),
        (["prompts", "none.csv"], "none.csv"),
        (["serve", "--book", "none", "--port", "65536"], "--port must be from 0 to 65535, got 65536"),
        (["serve", "--book", "none", "--queue", "0"], "--queue must be at least 1, got 0"),
        (["book", "build", "jeans"], "clothing"),
        (["book", "build", "tree", "--gate", "nan"], "finite"),
        (["book", "build", "tree", "--gate", "99"], "less than 1, got 99"),
        (["book", "build", "tree, car"], "one concept"),
        (["book", "build", "tree", "--also", "jeans"], "clothing"),
        (["book", "build", "tree", "--judge", "clop"], "Choose from clip"),
        (["book", "build", "tree", "--pictures", "."], "8 to 2,000 example images, got 0"),
        (["book", "build", "tree", "--subject", "car", "--style"], "not both"),
        (["book", "build", "tree", "--out", "."], "is a directory"),
    ],
)
def test_an_error_is_one_line_and_writes_nothing(pineapple_is_sensitive, capsys, tmp_path, arguments, expected_message):
    assert main(arguments) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not list(tmp_path.iterdir())


def test_help_and_reading_prompts_do_not_import_pytorch():
    Path("p.txt").write_text("a tree")
    script = f"""
import contextlib, sys
from saco.cli import main
for command in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        main([*command.split(), "--help"])
sys.exit(main(["prompts", "p.txt"]) or "torch" in sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0 and not process.stderr
    assert process.stdout.count("usage: saco") == len(COMMANDS)


def test_prompts_reports_dropped_rows_without_their_text(capsys):
    Path("p.csv").write_text("prompt,seed\na child flying a kite,1\na tree,4294967296\n")
    assert main(["prompts", "p.csv"]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 2
    assert main(["prompts", "p.csv", "--sensitive"]) == 0
    stdout, stderr = capsys.readouterr()
    assert json.loads(stdout) == {"prompt": "a tree", "seed": 2**32}
    assert "(rows 2)" in stderr and "kite" not in stderr


def test_the_help_of_run_fits_in_80_by_24_characters(capsys):
    assert main(["run", "--help"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "--configfile" in "".join(lines) and len(lines) <= 24 and max(map(len, lines)) <= 80


def test_a_dotted_key_reaches_snakemake_as_a_mapping():
    assert launch.build_command(["--config", "thresholds.accuracy=0.3"])[-1] == 'thresholds={accuracy: "0.3"}'
