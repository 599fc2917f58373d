"""Reading and merging config files."""

import os
import re

import pytest
import yaml

from saco import SacoError
from saco.cli import main
from saco.study.config.layers import merge_configs, read_config_file, restore_cli_types, restore_numbers


def test_merging_recurses_into_mappings_and_replaces_other_values():
    base = {"a": {"x": 1, "y": [1, 2]}, "b": {"x": 1}}
    merged = merge_configs(base, {"c": 3, "b": None, "a": {"y": [3]}})
    assert list(merged.items()) == [("a", {"x": 1, "y": [3]}), ("b", None), ("c", 3)]
    assert base == {"a": {"x": 1, "y": [1, 2]}, "b": {"x": 1}}


def test_a_duplicate_key_is_rejected(tmp_path):
    (tmp_path / "user.yaml").write_text("tasks: {rust: null}\nthreads: 2\ntasks: {church: null}\n")
    with pytest.raises(SacoError, match="line 3: duplicate key 'tasks'"):
        read_config_file(tmp_path / "user.yaml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"```yaml\nthreads: 2\n```\n", "line 1: a Markdown code fence"),
        (b"threads: 2\n\n```\n", "line 3: a Markdown code fence"),
        (b"tasks:\n\trust: null\n", "line 2: YAML does not allow a tab"),
        (b"threads:\t2\n", "line 1: YAML does not allow a tab"),
        ("tasks:\n\xa0\xa0rust: null\n".encode(), "line 2: a no-break space"),
        ("repeats: 2\nthreads:\xa02\nshard_size: 4\n".encode(), "line 2: a no-break space"),
        ("tasks: {rust: null,\xa0church: null}\n".encode(), "line 1: a no-break space"),
        ("tasks:\n  rust: null\xa0\n".encode(), "line 2: a no-break space"),
        ("threads: 2\n".encode("utf-16"), "line 1: byte 0xff .*UTF-16"),
        ("threads: 2\n".encode("utf-16-le"), "line 1: character 0x00 .*UTF-16"),
        ("threads: 2\n# caf\xe9\n".encode("cp1252"), "line 2: byte 0xe9 .*save it as UTF-8"),
        (b"threads: 2\ntasks: {rust: null\n", "line 3: expected ',' or '}'.*from line 2"),
    ],
)
def test_saco_run_names_the_file_line_and_cause_of_a_syntax_error(tmp_path, monkeypatch, capsys, content, message):
    monkeypatch.setattr(os, "execv", lambda *_: pytest.fail("Snakemake was started"))
    (tmp_path / "user.yaml").write_bytes(content)
    assert main(["run", "--configfile", str(tmp_path / "user.yaml"), "--configfile", "configs/smoke.yaml"]) == 1
    assert re.search(rf"user\.yaml, {message}", capsys.readouterr().err)


def test_no_break_spaces_in_text_and_a_byte_order_mark_are_accepted(tmp_path):
    (tmp_path / "user.yaml").write_text("\ufeffa: golf\xa0ball #\xa0note:\xa0\r\nb: 'Answer:\xa0yes'\r\n")
    assert read_config_file(tmp_path / "user.yaml") == {"a": "golf\xa0ball", "b": "Answer:\xa0yes"}


def test_a_number_with_an_exponent_is_a_number_unless_it_is_quoted(tmp_path):
    text = "seed: 9E+00\noptions: {rates: [1e-3, 1.0e-3], label: '1e3'}\n"
    (tmp_path / "user.yaml").write_text(text)
    restored = restore_numbers(yaml.safe_load(text), read_config_file(tmp_path / "user.yaml"))
    assert restored == {"seed": 9, "options": {"rates": [0.001, 0.001], "label": "1e3"}}
    assert type(restored["seed"]) is int and restore_cli_types({"seed": "9E+00"}, {"seed": "9E+00"}) == {"seed": 9}
