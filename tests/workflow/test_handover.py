"""Subsets of a study, and rerunning a study from its results directory."""

import json
import shutil
from contextlib import chdir

import pandas as pd
import pytest
import yaml
from support.tiny_clip import DIRECTORY_NAME, TINY_CLIP
from support.warm import run_warm
from support.workflow import ONLY_RUST, ROOT, load_study_config, run_snakemake

import saco
from saco import launch
from saco.study.config.layers import merge_with_defaults
from saco.study.config.study import validate_config
from saco.study.execution.handover import dump_config, write_handover
from saco.study.planning.plan import Plan

RESULTS = "results/smoke"
TARGETS = ["summary.csv", "leaderboard.csv"]
PLUGIN = """
import saco
from wording import NEGATIVE

class Mine(saco.Recipe):
    def build(self, given):
        return saco.NegativePrompt(NEGATIVE)
"""
STUDY = {
    "tasks": ONLY_RUST["tasks"] | {"rust": {"datasets": ["mine", "coco"]}},
    "datasets": {"mine": {"source": "file", "path": "my prompts.txt"}},
    "methods": ONLY_RUST["methods"]
    | {"saco": None, "word-filter": {"type": "word-filter"}, "mine": {"type": "plugin", "file": "code/mine.py"}},
    "scorers": {"clip": TINY_CLIP},
    "shard_size": 4,
}


def run_saco(directory, *arguments, fails=False):
    with chdir(directory):  # bundled configs are resolved against the working directory
        command = launch.build_command([*arguments, "--cores", "1"])
    exit_code, output = run_warm(command[2:], directory)
    assert (exit_code != 0) == fails, output[-4000:]
    return output


def read_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    (directory / "code").mkdir()
    (directory / "code/mine.py").write_text(PLUGIN)
    (directory / "code/wording.py").write_text("NEGATIVE = 'rust'\n")
    (directory / "my prompts.txt").write_text("".join(f"a rusty robot{'!' * count}\n" for count in range(6)))
    run_snakemake(directory, "smoke", *(f"{RESULTS}/tables/{name}" for name in TARGETS), **STUDY)
    return directory


def test_the_config_and_inputs_alone_rerun_the_study_to_the_same_tables(study_directory, tmp_path):
    results = study_directory / RESULTS
    shutil.copytree(results / "inputs", tmp_path / "copy/inputs")
    shutil.copy(results / "config.yaml", tmp_path / "copy")
    shutil.copytree(study_directory / DIRECTORY_NAME, tmp_path / DIRECTORY_NAME)
    arguments = [*(f"copy/tables/{name}" for name in TARGETS), "--configfile", "copy/config.yaml"]
    run_saco(tmp_path, *arguments)
    for name in (*(f"tables/{name}" for name in TARGETS), "config.yaml"):
        assert (tmp_path / "copy" / name).read_text() == (results / name).read_text()
    assert str(study_directory) not in (results / "config.yaml").read_text()
    assert "Nothing to be done" in run_saco(tmp_path, *arguments)
    assert not (tmp_path / "copy/outdated").exists()
    run_saco(tmp_path, *arguments, "--config", "methods.mine=null")
    [kept_config] = tmp_path.glob("copy/outdated/*/config.yaml")
    assert kept_config.read_text() == (results / "config.yaml").read_text()
    environment = json.loads((results / "environment.json").read_text())
    assert environment["runtime"]["backbone.precision"] == "fp32" and "torch" in environment["packages"]


def test_a_subset_shares_the_images_and_leaves_the_reports(study_directory, tmp_path):
    directory = shutil.copytree(study_directory, tmp_path / "study")
    results, configs = directory / RESULTS, ["--configfile", "configs/smoke.yaml", "own.yaml"]
    files = read_files(results)
    subset = f"{RESULTS}/subsets/rust.mine"
    output = run_saco(directory, f"{subset}/tables/summary.csv", *configs, "--tasks", "Rust", "--methods", "mine")
    assert "2 of 2 jobs" in output  # the task's summary, and summary.csv
    whole = saco.load_results(results)
    expected = whole.summary[whole.summary.method != "word-filter"].reset_index(drop=True)
    pd.testing.assert_frame_equal(saco.load_results(directory / subset).summary, expected)

    subset = f"{RESULTS}/subsets/limit2"
    run_saco(directory, f"{subset}/tables/summary.csv", *configs, "--limit", "2")
    images = saco.load_results(directory / subset).images
    assert set(images.groupby(["method", "dataset"]).size()) == {2} and set(images.method) == set(whole.methods)
    assert len(images.merge(whole.images, on=["method", "set", "index", "prompt", "seed"])) == len(images)
    current_files = read_files(results)
    assert {path: current_files[path] for path in files if path.name != ".lock"}.items() <= files.items()
    assert not (results / "outdated").exists()


def test_a_wrong_target_or_name_gets_the_right_one(study_directory):
    configs = ["--dry-run", "--configfile", "configs/smoke.yaml", "own.yaml"]
    output = run_saco(study_directory, "results/tables/table18.csv", *configs, fails=True)
    assert f"The target is {RESULTS}/tables/table18.csv" in output
    assert "table18" in run_saco(study_directory, f"{RESULTS}/tables/table99.csv", *configs, fails=True)
    assert "vanilla, word-filter, mine" in run_saco(study_directory, *configs, "--methods", "theirs", fails=True)


def test_table18_of_the_paper_needs_no_benign_image(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/Nudity_eta_3_K_16.csv").write_text("prompt\nan adult on a bench\n")
    output = run_saco(tmp_path, "results/paper/tables/table18.csv", "-n", "--configfile", "configs/paper.yaml")
    rules = {line.split()[0] for line in output.partition("Job stats:")[2].partition("total")[0].splitlines() if line}
    assert "score" in rules and not rules & {"generate", "photographs", "reference", "reward_env", "judge"}
    assert "Evaluation images: up to" in output


@pytest.mark.parametrize("names", [[], ["smoke"], ["mini-full"], ["wide"], ["paper", "field"]])
def test_a_dumped_config_is_the_same_config(names):
    config = load_study_config(*names)
    reloaded = validate_config(
        merge_with_defaults(yaml.safe_load(yaml.safe_dump(dump_config(config), sort_keys=False)))
    )
    for section in ("backbone", "tasks", "datasets", "scorers", "thresholds", "llm", "vlm"):
        assert getattr(reloaded, section) == getattr(config, section)
    assert {name: method.recipe for name, method in reloaded.methods.items()} == {
        name: method.recipe for name, method in config.methods.items()
    }


def test_a_sensitive_prompt_file_is_not_copied_and_a_users_config_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("a rusty robot in a barn\n")
    for sensitive in (False, True):
        plan = Plan(
            load_study_config(datasets={"implicit": {"source": "file", "path": "mine.txt", "sensitive": sensitive}})
        )
        assert write_handover(plan, {}) == []
        assert (tmp_path / "results/inputs/prompts/implicit/mine.txt").exists() != sensitive
    assert f'# Not copied: "{tmp_path / "mine.txt"}"' in (tmp_path / "results/config.yaml").read_text()
    shutil.copy(ROOT / "config.yaml", tmp_path / "results")
    assert "was not saved" in write_handover(plan, {})[0]
    assert (tmp_path / "results/config.yaml").read_text() == (ROOT / "config.yaml").read_text()
