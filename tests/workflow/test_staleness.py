"""No edit leaves a stale result or reruns an unaffected job, and no run deletes a result."""

import json
import os
import random
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support.tiny import write_model
from support.tiny_clip import TINY_CLIP
from support.workflow import ROOT, count_jobs_by_rule, get_planned_jobs, run_snakemake

from saco.core import digests
from saco.study.config.layers import merge_configs
from saco.study.execution.records import RecordStore

RESULTS = "results/smoke"
TABLES = f"{RESULTS}/tables"
TABLE_NAMES = ("summary", "leaderboard", "table14", "provenance", "comparisons", "task_church")
TARGETS = [*(f"{TABLES}/{name}.csv" for name in TABLE_NAMES), "sweep"]
PLUGIN_SHARD = f"{RESULTS}/model/tokens/church/flip/0.safetensors"
PROMPTS = "prompt,class\na church,church\na chapel,church\na tree,tree\n"
PLUGIN = """
import os
from pathlib import Path
import saco
from helper import FLIPPED_BITS

class Flip(saco.Method):
    def __init__(self, scale):
        self.scale = scale

    def edit(self, step, tokens):
        if os.environ.get("FAIL_IN_PLUGIN"):
            step.logits[-3]
        tokens[..., :FLIPPED_BITS] ^= step.scale == self.scale
        return tokens

def build(concept, book, scale_file):
    return Flip(int(Path(scale_file).read_text()))
"""
# A sitecustomize.py. The condition skips the job processes, which only contact a worker and need not import PyTorch.
DEFAULT_TO_BF16 = """
import sys
if "torch" in sys.modules:
    from saco.core import devices
    select_dtype = devices.select_dtype
    devices.select_dtype = lambda precision, device: select_dtype(precision or "bf16", device)
"""
STUDY = {
    "backbone": {"source": "model"},
    "tasks": {"parachute": None, "rust": None, "church": {"datasets": ["own", "coco"], "twin": None}},
    "task_defaults": {
        "object": {
            "book_images": 2,
            "judge": "judge.py",
            "collection": {"scales": [2, 3]},
            "editing": {"scales": [2, 3], "radius": 2},
            "calibration": {"budget": 0.5, "background_images": 4, "concept_images": 4},
        }
    },
    "datasets": {"own": {"source": "file", "path": "own.csv"}, "coco": {"prompts": 2}},
    "methods": dict.fromkeys(["negative", "slvar-max", "evar-a", "word-filter", "scale-erasure", "checker", "rewind"])
    | {"flip": {"type": "plugin", "file": "plugins/flip.py", "options": {"scale_file": "scale.txt"}}},
    "scorers": {"truth": None, "clip": TINY_CLIP},
    "ablations": {"tasks": []},
    "sweep": {"flip": {"options.scale_file": ["scale.txt"]}},
}
REPORT_RULES = {"summarise", "summary", "table", "comparisons", "chart"}
GENERATION_RULES = {"generate", "score", *REPORT_RULES}


def write_with_old_mtime(path, text):
    """Write `text` and set an old mtime, as cp -p or mv would."""
    path.write_text(text)
    os.utime(path, (0, 0))


def read_files(directory, *patterns):
    paths = (path for pattern in patterns for path in directory.glob(pattern) if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_reports(directory):
    """Return the reports that are reproducible to the byte, by their path in the results directory."""
    return read_files(directory / RESULTS, "tables/*", "model/summaries/*.csv", "model/sweeps/*.csv", "figures/*.png")


def read_archive(directory):
    """Return each archived file as a pair of its former path and its content."""
    runs = (directory / RESULTS).glob("outdated/*")
    return {item for run in runs for item in read_files(run, "**/*").items()}


def read_stored_results(directory):
    return read_files(directory / RESULTS / "model", "books/*", "collected/*", "tokens/**/*", "scores/**/*")


def get_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in (directory / RESULTS).rglob("*") if path.name != ".lock"}


@dataclass
class Workspace:
    """A user's working directory and config. Every method after `plan_jobs` is an edit."""

    directory: Path
    config: dict = field(default_factory=lambda: STUDY)

    def run_workflow(self, *arguments, **options):
        return run_snakemake(self.directory, "smoke", *arguments, **self.config | options)

    def build_reports(self):
        self.run_workflow(*TARGETS)
        return read_reports(self.directory)

    def plan_jobs(self):
        return get_planned_jobs(self.directory, "smoke", *TARGETS, **self.config)

    def change_threshold(self):
        self.config = merge_configs(self.config, {"thresholds": {"accuracy": 0.1}})

    def change_split(self):
        self.config = merge_configs(self.config, {"split": "validation"})

    def change_radius(self):
        self.config = merge_configs(self.config, {"methods": {"saco": {"radius": 5}}})

    def replace_prompts(self):
        write_with_old_mtime(self.directory / "own.csv", PROMPTS.replace("chapel", "temple"))

    def replace_weights(self):
        write_model(self.directory / "model", salt="older")
        for file in (self.directory / "model").glob("*.pth"):
            os.utime(file, (0, 0))

    def edit_plugin_import(self):
        write_with_old_mtime(self.directory / "plugins/helper.py", "FLIPPED_BITS = 9")

    def edit_option_file(self):
        write_with_old_mtime(self.directory / "scale.txt", "1")

    def add_background_prompts(self):
        (self.directory / "model/prompts.json").write_text('{"captions": ["a", "b", "c"], "contexts": ["a {}"]}')

    def touch_inputs(self):
        for name in (
            "own.csv",
            "model/infinity.pth",
            "plugins/flip.py",
            "results/smoke/model/collected/church.safetensors",
        ):
            (self.directory / name).touch()

    def move_directory(self):
        """Copy the directory without .snakemake and without the files' mtimes."""
        target = self.directory.with_name(f"{self.directory.name} moved")
        self.directory = shutil.copytree(
            self.directory, target, ignore=shutil.ignore_patterns(".*"), copy_function=shutil.copy
        )


EXPECTED_RERUNS = {
    Workspace.change_threshold: REPORT_RULES,
    Workspace.change_split: {"prompt_set", *GENERATION_RULES},
    Workspace.change_radius: GENERATION_RULES,
    Workspace.replace_prompts: {"prompt_set", *GENERATION_RULES},
    Workspace.replace_weights: {"collect", "calibrate", *GENERATION_RULES},
    Workspace.edit_plugin_import: GENERATION_RULES,
    Workspace.edit_option_file: GENERATION_RULES,
    Workspace.add_background_prompts: {"calibrate", *GENERATION_RULES},
    Workspace.touch_inputs: set(),
    Workspace.move_directory: set(),
}
AFFECTED_METHOD = {
    Workspace.change_radius: "/saco/",
    Workspace.edit_plugin_import: "/flip/",
    Workspace.edit_option_file: "/flip/",
    Workspace.add_background_prompts: "/flip/",
}


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_model(directory / "model")
    (directory / "plugins").mkdir()
    files = {"own.csv": PROMPTS, "plugins/flip.py": PLUGIN, "plugins/helper.py": "FLIPPED_BITS = 1", "scale.txt": "2"}
    files["judge.py"] = "def shows(image, concept): return bool(image.sum() % 2)"
    for name, text in files.items():
        (directory / name).write_text(text)
    Workspace(directory).build_reports()
    return directory


@pytest.fixture
def workspace(finished_directory, tmp_path):
    return Workspace(shutil.copytree(finished_directory, tmp_path / "copy"))


@pytest.mark.parametrize("edit", EXPECTED_RERUNS, ids=lambda edit: edit.__name__)
def test_dry_run_after_an_edit_plans_only_the_affected_jobs_and_writes_nothing(workspace, edit):
    edit(workspace)
    shutil.rmtree(workspace.directory / digests.SCRATCH_DIRECTORY / "jobs", ignore_errors=True)
    mtimes = get_mtimes(workspace.directory)
    jobs = workspace.plan_jobs()
    assert (
        get_mtimes(workspace.directory) == mtimes
        and not (workspace.directory / digests.SCRATCH_DIRECTORY / "jobs").exists()
    )
    assert count_jobs_by_rule(jobs).keys() == EXPECTED_RERUNS[edit]
    assert all(AFFECTED_METHOD.get(edit, "") in output for rule, output in jobs if rule == "generate")


def build_one_table(workspace, rng):
    workspace.run_workflow(f"{TABLES}/{rng.choice(TABLE_NAMES)}.csv")


def delete_outputs_and_rerun(workspace, rng):
    deleted = [rng.choice(sorted((workspace.directory / RESULTS).glob(pattern))) for pattern in DELETED_PATTERNS]
    for path in deleted:
        path.unlink()
    workspace.run_workflow(*TARGETS)
    assert all(path.exists() for path in deleted)


def run_with_touch(workspace, rng):
    (workspace.directory / TABLES / "table14.md").write_text("edited, so that a job is stale")
    before = get_mtimes(workspace.directory)
    assert "--touch is not supported" in workspace.run_workflow(*TARGETS, "--touch", fails=True)
    assert get_mtimes(workspace.directory) == before


def stop_after_a_rule(workspace, rng):
    option, rule = rng.choice([("--until", "generate"), ("--until", "score"), ("--omit-from", "summarise")])
    workspace.run_workflow(*TARGETS, "--forcerun", PLUGIN_SHARD, option, rule)


def fail_in_the_plugin(workspace, rng):
    output = workspace.run_workflow(
        *TARGETS, "--forcerun", PLUGIN_SHARD, fails=True, environment={"FAIL_IN_PLUGIN": "1"}
    )
    assert "plugins/flip.py, line 13 raised KeyError: -3" in output


DELETED_PATTERNS = ("model/books/*", "model/tokens/**/*.safetensors", "tables/*.tex")
ACTIONS = (build_one_table, delete_outputs_and_rerun, run_with_touch, stop_after_a_rule, fail_in_the_plugin)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SACO_TEST_SEQUENCES", 1))))
def test_no_sequence_of_edits_and_runs_loses_a_result_or_leaves_a_stale_one(workspace, tmp_path, seed):
    """Every sequence has all edits and all actions, in its own order."""
    rng = random.Random(seed)
    edits, actions = rng.sample(list(EXPECTED_RERUNS), len(EXPECTED_RERUNS)), rng.sample(ACTIONS, len(ACTIONS))
    initial = expected = read_reports(workspace.directory)
    for index, action in enumerate(actions):
        for edit in edits[index :: len(actions)]:
            edit(workspace)
        previous, stored, mtimes = expected, read_stored_results(workspace.directory), get_mtimes(workspace.directory)
        action(workspace, rng)
        remaining, archived = read_reports(workspace.directory), read_archive(workspace.directory)
        assert all(name in remaining or (name, content) in archived for name, content in previous.items()), action
        lost = [name.rpartition("/")[0] for name in stored.keys() - read_stored_results(workspace.directory).keys()]
        assert lost == (["tokens/church/flip"] if action is fail_in_the_plugin else []), action  # the failed shard
        has_run = action is not run_with_touch and get_mtimes(workspace.directory) != mtimes
        expected = workspace.build_reports()
        assert not has_run or [name for name in remaining if remaining[name] != expected[name]] == [], action
    fresh = shutil.copytree(workspace.directory, tmp_path / "fresh", ignore=shutil.ignore_patterns(".*", "results"))
    assert initial != expected == Workspace(fresh, workspace.config).build_reports()


def test_building_one_table_after_a_plugin_edit_archives_every_other_report(workspace):
    before = read_reports(workspace.directory)
    (workspace.directory / RESULTS / "report.html").write_text("embeds the tables")
    workspace.edit_plugin_import()
    output = workspace.run_workflow(f"{TABLES}/leaderboard.csv")
    remaining = read_reports(workspace.directory)
    assert {Path(name).stem for name in remaining} == {"leaderboard", "church"}
    assert remaining["model/summaries/church.csv"] != before["model/summaries/church.csv"]
    archived = {name: content for name, content in read_archive(workspace.directory) if name in before}
    assert archived == {name: before[name] for name in before.keys() - remaining.keys()}
    assert f"{RESULTS}/outdated/" in output and ("report.html", b"embeds the tables") in read_archive(
        workspace.directory
    )


def test_run_that_fails_at_check_deletes_nothing(workspace):
    reports, stored = read_reports(workspace.directory), read_stored_results(workspace.directory)
    output = workspace.run_workflow(
        *TARGETS, fails=True, environment={"CUDA_VISIBLE_DEVICES": ""}, model_job={"gpu": True}
    )
    assert "There is no device cuda" in output and f"{RESULTS}/outdated/" in output
    assert (
        read_archive(workspace.directory) >= set(reports.items()) and read_stored_results(workspace.directory) == stored
    )


def test_rebuild_archives_only_the_files_that_a_user_edited(workspace):
    before = read_reports(workspace.directory)
    (workspace.directory / TABLES / "table14.tex").write_text("my edit")
    assert workspace.build_reports() == before and read_archive(workspace.directory) == {
        ("tables/table14.tex", b"my edit")
    }


@pytest.mark.parametrize("arguments", [("--until", "prompt_set"), ("--omit-from", "check")])
def test_first_run_can_stop_before_the_leaderboard(workspace, arguments):
    shutil.rmtree(workspace.directory / RESULTS)
    assert "The results are in" in workspace.run_workflow(*TARGETS, *arguments)
    assert (workspace.directory / RESULTS / "model/prompts/sets/coco.json").exists() and not read_stored_results(
        workspace.directory
    )


def test_file_target_does_not_rebuild_deleted_token_maps(workspace):
    shutil.rmtree(workspace.directory / RESULTS / "model/tokens")
    workspace.change_threshold()
    assert count_jobs_by_rule(
        get_planned_jobs(workspace.directory, "smoke", TARGETS[0], **workspace.config)
    ).keys() == {
        "summarise",
        "summary",
    }


def edit_records(directory, edit):
    for path in (directory / RESULTS / "records").rglob("*.json"):
        path.write_text(json.dumps(edit(json.loads(path.read_text()))))


def test_machine_with_another_default_precision_continues_only_with_the_recorded_one(workspace, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(DEFAULT_TO_BF16)
    other_machine, stored = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}, read_stored_results(workspace.directory)
    workspace.config = merge_configs(workspace.config, {"methods": {"wide": {"type": "saco", "radius": 5}}})
    output = workspace.run_workflow(TARGETS[0], fails=True, environment=other_machine)
    assert "backbone.precision is fp32 for the stored results, but bf16 for this machine" in output
    assert read_stored_results(workspace.directory) == stored

    workspace.config = merge_configs(workspace.config, {"backbone": {"precision": "fp32"}})
    assert all("/wide/" in path for rule, path in workspace.plan_jobs() if rule not in REPORT_RULES)
    workspace.run_workflow(TARGETS[0], environment=other_machine)
    record = RecordStore(workspace.directory / RESULTS).read("model/scores/church/wide/0.parquet")
    assert record.runtime["backbone.precision"] == "fp32" and len(record.hub_revisions["google/flan-t5-small"]) == 40

    workspace.config = merge_configs(workspace.config, {"backbone": {"precision": "bf16"}})
    assert count_jobs_by_rule(workspace.plan_jobs())["generate"] == len(
        list((workspace.directory / RESULTS).glob("model/tokens/**/*.safetensors"))
    )


def test_hub_model_whose_weights_changed_is_refused(workspace):
    def set_earlier_weights(record):
        return record | {
            "runtime": {key: "0" * 64 if "/" in key else value for key, value in record["runtime"].items()}
        }

    edit_records(workspace.directory, set_earlier_weights)
    workspace.change_radius()
    output = workspace.run_workflow(TARGETS[0], fails=True)
    assert "google/flan-t5-small/model.safetensors has SHA-256 000000000000 for the stored results" in output


def test_records_without_a_runtime_stay_current(workspace):
    """0.5.0 wrote its records without these keys."""
    new_keys = ("runtime", "hub_revisions", "gpu_name")
    edit_records(workspace.directory, lambda record: {key: record[key] for key in record if key not in new_keys})
    assert workspace.plan_jobs() == [("table", f"{TABLES}/provenance.csv")]  # it reads the records
    workspace.change_radius()
    assert "no recorded device or precision" in workspace.run_workflow(
        f"{RESULTS}/model/scores/church/saco/0.parquet", PLUGIN_SHARD
    )


def test_provenance_table_shows_each_inputs_digest(finished_directory):
    table = (finished_directory / TABLES / "provenance.csv").read_text()
    for name in ("own.csv", "model/infinity.pth", "plugins/helper.py", "scale.txt"):
        assert f"digest of {Path(name).name},{digests.compute_digest(finished_directory / name)[:16]}" in table


def test_dropped_tasks_table_is_archived(workspace):
    table = (workspace.directory / TABLES / "task_church.csv").read_bytes()
    workspace.config = merge_configs(
        workspace.config, {"tasks": {"church": None, "tree": {"concept": "tree", "datasets": ["own"]}}}
    )
    (workspace.directory / TABLES / "my notes.txt").touch()
    run_snakemake(workspace.directory, "smoke", f"{TABLES}/config.csv", **workspace.config)
    assert {path.stem for path in (workspace.directory / TABLES).iterdir()} == {"config", "my notes"}
    assert ("tables/task_church.csv", table) in read_archive(workspace.directory)


def test_plugin_that_cannot_load_fails_before_any_job(workspace):
    (workspace.directory / "plugins/helper.py").unlink()
    output = run_snakemake(workspace.directory, "smoke", "-n", fails=True, **workspace.config)
    assert "flip.py, line 5 does not load" in output and "Traceback" not in output
