"""The manual's snippets and links. Blocks marked `console` need a GPU, a key or minutes, and are not run."""

import re
import runpy
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest
import yaml
from support.commands import read_pixels
from support.manual import PAGES, list_code_blocks
from support.small_builds import shrink_builds
from support.warm import run_warm
from support.workflow import ROOT, load_study_config

from saco import launch
from saco.methods.base import RECIPES
from saco.methods.baselines.slvar import Guidance
from saco.mini.truth import World
from saco.scorers.base import RATERS
from saco.study.config.study import Config
from saco.study.datasets.base import SOURCES
from saco.study.planning.plan import Plan


def get_file_name(language, code):
    """Return the name under which the manual tells the reader to save a code block, if any."""
    named = re.match(r"# (\w+\.\w+)\n", code)
    return "mine.csv" if language == "csv" else named and named[1]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if list_code_blocks(page, "sh", "python")], ids=lambda page: page.name
)
def test_commands_and_snippets_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for language, code in list_code_blocks(page, "sh", "python", "csv", "yaml"):
        if name := get_file_name(language, code):
            (tmp_path / name).write_text(code)
        elif language == "sh":
            for line in code.splitlines():
                arguments = shlex.split(line)
                command = launch.build_command(arguments[2:])[2:] if arguments[1] == "run" else arguments
                status, output = run_warm(command, tmp_path, shrink_builds)
                assert status == 0, output
        elif language == "python":
            assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0, code
    if page.name == "extending.md":
        comparison = read_pixels(tmp_path / "steered.png")
        assert [World().shows(half, "church") for half in (comparison[:, :96], comparison[:, -96:])] == [True, False]


@pytest.mark.parametrize(
    "code", [code for page in PAGES for _, code in list_code_blocks(page, "yaml") if not get_file_name("yaml", code)]
)
def test_other_config_snippets_are_planned(code, monkeypatch):
    monkeypatch.chdir(ROOT)
    base_configs = ["paper"] if "configs/paper.yaml" in code else []
    assert Plan(load_study_config(*base_configs, **yaml.safe_load(code))).shards


def test_the_api_reference_is_what_the_docstrings_say():
    assert runpy.run_path(str(ROOT / "docs/make_api.py"))["render_page"]() == (ROOT / "docs/api.md").read_text()


def test_the_reference_has_every_key():
    schema, page = Config.model_json_schema(), (ROOT / "docs/config.md").read_text()
    keys = {key for part in (schema, *schema["$defs"].values()) for key in part.get("properties", ())}
    named = [registry[name] for registry in (RECIPES, SOURCES, RATERS) for name in registry]
    keys |= {kind.name for kind in named} | {field.name for kind in (*named, Guidance) for field in fields(kind)}
    as_code = {word for span in re.findall(r"`([^`]+)`", page) for word in re.findall(r"[\w-]+", span)}
    assert keys - as_code == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        ]
