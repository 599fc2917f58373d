"""Snakemake's options, profiles and versions, under `saco run` and plain `snakemake`."""

import json
import os
import re
import subprocess
import sys
import tomllib
from types import SimpleNamespace

import pandas as pd
import pytest
from snakemake.settings.types import StorageSettings
from snakemake.utils import available_cpu_count
from support.warm import run_warm
from support.workflow import ROOT, TINY_RUST, build_snakemake_command, run_snakemake

from saco import SacoError, launch
from saco.cli.options import build_parser
from saco.study.execution.startup import configure_workflow

BOOK = "results/mini/collected/rust.safetensors"
CONFIG_TABLE = "results/smoke/tables/config.csv"


def run_default_study(directory, *arguments):
    exit_code, output = run_warm(["snakemake", "-s", ROOT / "Snakefile", *arguments], directory)
    assert exit_code == 0, output
    return output


def get_max_thread_count(output):
    return max(map(int, re.findall(r"threads: (\d+)", output)), default=1)


def test_every_config_file_and_key_reaches_the_study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.yaml").write_text("results_dir: out\nrepeats: 2\ntasks: {rust: {calibration: {seed: 9E+00}}}")
    (tmp_path / "b.yaml").write_text("repeats: 3")
    (tmp_path / "profile").mkdir()
    (tmp_path / "profile/config.yaml").write_text("config: [shard_size=77, threads=5]")
    options = "--configfile a.yaml --config thresholds.accuracy=0.31 --configfile b.yaml --profile profile"
    arguments = ["out/tables/config.csv", *options.split(), "--config", "thresholds.drop=0.07", "threads=6"]
    exit_code, output = run_warm(launch.build_command(arguments)[2:], tmp_path)
    assert exit_code == 0, output
    record = json.loads((tmp_path / "out/records/tables/config.csv.json").read_text())
    config = json.loads(record["settings"]["config"]["as_written"])
    assert (config["repeats"], config["shard_size"], config["threads"]) == (3, 77, 6)
    assert config["thresholds"]["accuracy"] == 0.31 and config["thresholds"]["drop"] == 0.07
    assert config["tasks"]["rust"]["calibration"]["seed"] == 9


@pytest.mark.parametrize(
    ("profile", "thread_count"),
    [("cores: 1", 1), ("cores: 999", 999), ((ROOT / "profiles/slurm/config.yaml").read_text(), 999)],
    ids=["one core", "more cores than the machine", "slurm"],
)
def test_profile_sets_the_cores(tmp_path, profile, thread_count):
    (tmp_path / "config.yaml").write_text(profile)
    output = run_default_study(tmp_path, BOOK, "-n", "--profile", ".", "--config", "threads=999")
    assert get_max_thread_count(output) == thread_count, output


def test_run_uses_all_cores_by_default(tmp_path):
    output = run_default_study(tmp_path, "results/mini/prompts/books/church.json", "--verbose")
    assert f"Provided cores: {available_cpu_count()}" in output, output


def test_training_a_bundled_model_uses_the_cores_of_this_machine(tmp_path):
    output = run_default_study(tmp_path, "train_mini", "train_wide", "-n", "--cores", "999")
    assert "rule train_wide:" in output and get_max_thread_count(output) == available_cpu_count()


def test_storage_provider_is_refused_by_name():
    workflow = SimpleNamespace(storage_settings=StorageSettings(default_storage_provider="fs"))
    with pytest.raises(SacoError, match="--default-storage-provider fs is not supported"):
        configure_workflow(workflow)


def test_doctor_reads_every_config_file():
    options = build_parser().parse_args(["doctor", "--configfile", "a.yaml", "b.yaml", "--configfile", "c.yaml"])
    assert list(map(str, options.configfile)) == ["a.yaml", "b.yaml", "c.yaml"]


@pytest.fixture(scope="module")
def oldest_version():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [version] = re.findall(r"snakemake>=([\d.]+)", " ".join(dependencies))
    return version


@pytest.fixture(scope="module")
def cold_run(tmp_path_factory, oldest_version):
    """The directory and output of the one run in a new interpreter, which takes long to start.

    It rebuilds a stale table with the oldest supported Snakemake, in an environment whose path has a space.
    """
    directory = tmp_path_factory.mktemp("cold")
    options = ["--quiet", "--no-deps", "--no-compile", "--target", directory / "site"]
    requirements = [f"snakemake=={oldest_version}", "appdirs"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements], check=True)
    (directory / "my env").symlink_to(sys.prefix)
    python = directory / "my env" / os.path.relpath(sys.executable, sys.prefix)
    run_snakemake(directory, "smoke", CONFIG_TABLE, shard_size=77)
    command = build_snakemake_command(directory, "smoke", CONFIG_TABLE, "-p", cores=None, shard_size=88)
    environment = os.environ | {"PYTHONPATH": f"{directory / 'site'}:{ROOT}", "PYTHONPROFILEIMPORTTIME": "1"}
    process = subprocess.run([python, *command[1:]], cwd=directory, env=environment, capture_output=True, text=True)
    output = process.stdout + process.stderr
    assert process.returncode == 0, output[-6000:]
    return directory, output


def test_oldest_supported_snakemake_rebuilds_a_stale_table(cold_run, oldest_version):
    directory, _ = cold_run
    assert f'min_version("{oldest_version}")' in (ROOT / "Snakefile").read_text()
    assert "shard_size,88" in (directory / CONFIG_TABLE).read_text()
    record = json.loads((directory / "results/smoke/records/tables/config.csv.json").read_text())
    assert record["packages"]["snakemake"] == oldest_version


def test_jobs_use_an_interpreter_in_a_path_with_spaces(cold_run):
    _, output = cold_run
    assert re.search(r"'[^'\n]*/my env/[^'\n]*' .*stage\.py", output)


def test_scheduler_does_not_import_the_scorer_libraries(cold_run):
    """Each of them would add seconds to every run, including one with nothing to do."""
    _, output = cold_run
    scheduler_imports = set(re.findall(r"\| +([\w.]+)$", output.partition("Building DAG")[0], re.M))
    assert "saco.study.planning.plan" in scheduler_imports
    assert not scheduler_imports & {"open_clip", "torch_fidelity", "seaborn"}


def test_class_column_splits_a_prompt_file_and_each_set_gets_a_table_row(tmp_path):
    tasks = {"rust": None, "parachute": None, "church": {"datasets": ["objects", "own"]}}
    datasets = {"own": {"source": "file", "path": str(ROOT / "tests/cases/ordinary.csv")}}
    targets = [f"results/smoke/tables/{name}.csv" for name in ("table14", "summary")]
    options = ["--verbose", "--config", "methods={saco: null}"]
    output = run_snakemake(tmp_path, "smoke", *targets, *options, **TINY_RUST | {"tasks": tasks, "datasets": datasets})
    assert "sensitive" not in "".join(line for line in output.splitlines() if line.startswith("saco:"))
    assert "rule generate:" in output
    table, summary = (pd.read_csv(tmp_path / target) for target in targets)
    summary = summary.query("dataset == 'own'").set_index("metric")
    assert summary.n[["acc_t", "acc_o"]].tolist() == [3, 2] and set(summary.method) == {"vanilla"}
    assert table.dataset.tolist() == ["objects", "own"]
