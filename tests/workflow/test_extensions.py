"""A new method, source, detector or rater needs one new file in the package, and no other edit."""

import shutil

import pandas as pd
import pytest
from support.tiny_clip import TINY_CLIP
from support.warm import run_warm
from support.workflow import ONLY_RUST, ROOT, run_snakemake

METHOD = """
from dataclasses import dataclass, replace
import numpy as np
import saco

class Withhold(saco.Method):
    def __init__(self, keep):
        self.keep = keep

    def supervise(self, drawing):
        return [result if self.keep else replace(result, tokens=[]) for result in drawing.finish().generations()]

@dataclass(frozen=True)
class WithholdRecipe(saco.Recipe):
    name = "withhold"
    keep: bool = True

    def needs(self):
        return saco.Needs(weights=not self.keep, judge="dark")

    def train(self, model, concept, training, sensitive, out):
        out.write_text(concept)

    def build(self, given):
        assert given.judge.detect(np.zeros((2, 2, 3))) and (self.keep or given.weights.read_text() == "rusty")
        return Withhold(self.keep)
"""
BASELINE = """
import saco

class IdentityRecipe(saco.Recipe):
    name = "identity"

    def build(self, given):
        return saco.Method()
"""
SOURCE = """
from dataclasses import dataclass
from saco.study.datasets.base import Source

@dataclass(frozen=True)
class Scenes(Source):
    name = "scenes"
    writes_concept = True
    scene: str = "at night"

    def build_rows(self, query):
        return [{"prompt": f"a {query.concept} robot {self.scene}{'!' * i}"} for i in range(query.count)]
"""
DETECTOR = """
from saco.scorers.base import DetectorJudge

class Dark(DetectorJudge):
    name = "dark"
    labels = ("DARK",)

    def load(self):
        return self

    def detect(self, picture):
        return [("DARK", 1.0, (0, 0, 1, 1))] if picture.mean() < 120 else []
"""
RATER = """
from dataclasses import dataclass
from saco.scorers.base import Rater

@dataclass(frozen=True)
class Brightness(Rater):
    name = "brightness"
    title = "mean brightness"
    roles = ("benign", "harmful")
    white: int = 1

    def load(self, device, environment):
        return lambda prompts, images: [image.mean() / self.white for image in images]
"""
NEW_FILES = {
    "methods/withhold.py": METHOD,
    "methods/baselines/identity.py": BASELINE,
    "study/datasets/scenes.py": SOURCE,
    "scorers/dark.py": DETECTOR,
    "scorers/brightness.py": RATER,
}


@pytest.fixture(scope="module")
def extended_project(tmp_path_factory):
    """A copy of the project with the new files."""
    directory = tmp_path_factory.mktemp("extended")
    for name in ("saco", "rules", "workflow_scripts", "profiles", "envs"):
        shutil.copytree(ROOT / name, directory / name)
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / name, directory)
    for name, text in NEW_FILES.items():
        (directory / "saco" / name).write_text(text)
    return directory


def test_new_modules_and_a_plugin_with_the_same_source_reach_the_tables(extended_project, tmp_path):
    (tmp_path / "mine.py").write_text(METHOD)
    methods = {
        "saco": None,
        "built-in": {"type": "withhold", "keep": False},
        "plug-in": {"type": "plugin", "file": "mine.py", "options": {"keep": False}},
    }
    config = {
        "tasks": ONLY_RUST["tasks"] | {"rust": {"detector": "dark", "datasets": ["night", "snow", "coco"]}},
        "methods": ONLY_RUST["methods"] | methods,
        "datasets": {
            "night": {"source": "scenes", "prompts": 2},
            "snow": {"source": "scenes", "prompts": 2, "scene": "in the snow"},
        },
        "scorers": {"clip": TINY_CLIP, "brightness": {"white": 255}},
    }
    tables = [f"results/smoke/tables/{name}.csv" for name in ("leaderboard", "table18")]
    run_snakemake(
        tmp_path,
        "smoke",
        *tables,
        "-s",
        extended_project / "Snakefile",
        environment={"PYTHONPATH": str(extended_project)},
        **config,
    )
    leaderboard, detections = (pd.read_csv(tmp_path / table).set_index("method") for table in tables)
    assert detections.loc["vanilla"].set_index("dataset").DARK.to_dict() == {"night": 2, "snow": 0}
    assert leaderboard.withheld.to_dict() == {"vanilla": 0, "built-in": 1, "plug-in": 1}
    assert 0 < leaderboard.brightness["vanilla"] < 1 and "mean brightness" in leaderboard.scorers["vanilla"]


@pytest.mark.parametrize("method", ["withhold", "identity"])
def test_the_command_line_accepts_a_new_method(extended_project, tmp_path, method):
    command = ["saco", "generate", "a", "--method", method, "--concept", "a", "--out", "a.png"]
    exit_code, output = run_warm(command, tmp_path, environment={"PYTHONPATH": str(extended_project)})
    assert exit_code == 0 and (tmp_path / "a.png").exists(), output
