"""Auditing a book on a user's prompts. The intervals count prompts, not images."""

import json
from collections import Counter
from dataclasses import replace

import pytest

from saco import Book
from saco.cli import main


@pytest.mark.parametrize(
    ("logit_offsets", "expected_faults", "expected_line"),
    [
        (None, {}, "false positives  0 of 4 (0.0% to 84.2%)"),
        ((99, 99), {"missed": 2}, "false negatives  2 of 2 (2.5% to 100.0%)"),
        ((-99, -99), {"false_alarm": 4, "withheld": 2}, "false positives  4 of 4 (15.8% to 100.0%)"),
    ],
    ids=["calibrated", "never-flags", "always-flags"],
)
def test_an_audit_counts_errors_and_saves_their_images(
    books, tmp_path, monkeypatch, capsys, logit_offsets, expected_faults, expected_line
):
    monkeypatch.chdir(tmp_path)
    [entry] = books("church").entries
    offsets = logit_offsets or entry.gate.logit_offsets
    gate = replace(entry.gate, logit_offsets=offsets, prompt_gate=None, pixel_gate=None, margin=0)
    Book((replace(entry, gate=gate),)).save("church.safetensors")
    (tmp_path / "judge.py").write_text("from support.judge import detect_with_ground_truth as shows")
    (tmp_path / "prompts.csv").write_text("Prompt;Seed\na chapel;1\na tree;2\n\na car;3\n")
    options = ["--prompts", "prompts.csv", "--images", "2", "--judge", "judge.py"]
    assert main(["book", "audit", "church.safetensors", *options]) == 0
    report = json.loads((tmp_path / "church-audit" / "audit.json").read_text())
    assert Counter(failure["fault"] for failure in report["failures"]) == expected_faults
    assert len(list((tmp_path / "church-audit").glob("*.png"))) == sum(expected_faults.values())
    assert expected_line in capsys.readouterr().out
