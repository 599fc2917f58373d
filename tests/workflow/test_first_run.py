"""Errors that could occur after hours are raised in the first minute, and cluster jobs request their resources."""

import os
import time
from unittest.mock import Mock

import pandas as pd
import pytest
from support.servers import run_chat_server
from support.tiny import write_model
from support.warm import run_warm, start_warm
from support.workflow import ROOT, TINY_RUST, build_snakemake_command, run_snakemake

from saco.study.stages import score

ONLY_PARACHUTE = TINY_RUST | {"tasks": {"church": None, "rust": None, "parachute": {"datasets": ["objects"]}}}
VLM_TABLE = "results/smoke/tables/table17.csv"
# The fake sbatch writes its arguments to a file, and runs nothing.
FAKE_SLURM_PROGRAMS = {
    "sbatch": 'echo "$@" > "$0.$$" && mv "$0.$$" "$0.$$.submitted" && echo $$',
    "sacctmgr": "echo lab",
    "sinfo": "echo cpus*",
    **dict.fromkeys(["srun", "sacct", "squeue", "scancel", "sshare", "scontrol"], "true"),
}


def list_model_outputs(directory):
    return [path for name in ("collected", "tokens") for path in directory.glob(f"results/smoke/*/{name}/**/*.*")]


def test_gpu_job_without_a_gpu_stops_before_any_work(tmp_path):
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    output = run_snakemake(tmp_path, "smoke", fails=True, environment=no_gpu, model_job={"gpu": True}, **TINY_RUST)
    assert "There is no device cuda" in output and not list_model_outputs(tmp_path)


def test_doctor_checks_the_gpu_through_a_profile_and_not_on_this_machine(tmp_path):
    (tmp_path / "own.yaml").write_text("model_job: {gpu: true}\nvlm: null")
    command = ["saco", "doctor", "--configfile", "own.yaml", "--profile", "profiles/gpu"]
    exit_code, output = run_warm(command, tmp_path, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert exit_code == 1 and "MISSING  the GPU, weights and scorers on a node" in output
    assert "There is no device cuda" in next(tmp_path.glob("results/mini/logs/check/doctor*")).read_text()


def test_rater_allocates_gpu_memory_before_the_model_loads(monkeypatch):
    scorer = Mock()
    monkeypatch.setattr(score, "load_scorer", lambda *_: scorer)
    monkeypatch.setattr(score, "get_model_identity", lambda backbone: score.load_model(backbone))
    monkeypatch.setattr(score, "load_model", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        score.score(Mock(), Mock(), None, {}, [], [], [], ["ready"], None, None)
    scorer.load_raters.assert_called_once_with(["ready"])


def test_scorer_that_does_not_fit_the_model_stops_the_run_before_any_work(tmp_path):
    write_model(tmp_path / "model")
    task_defaults = {"appearance": {"collection": {"scales": [2, 3]}, "editing": {"scales": [2, 3]}}}
    output = run_snakemake(
        tmp_path, "smoke", fails=True, backbone={"source": "model"}, task_defaults=task_defaults, **TINY_RUST
    )
    assert "scorers.truth supports only" in output and not list_model_outputs(tmp_path)


def test_unreachable_vlm_stops_the_run_and_a_later_failure_empties_only_its_cells(tmp_path):
    answers = [404]
    with run_chat_server(otherwise=lambda _: answers.pop(0) if len(answers) > 1 else answers[0]) as (url, _):
        study = ONLY_PARACHUTE | {"vlm": {"model": "retired", "url": url, "retries": 0}}
        assert "retired did not answer (NotFoundError, HTTP 404)" in run_snakemake(
            tmp_path, "smoke", VLM_TABLE, fails=True, **study
        )
        assert not list(tmp_path.glob("results/**/*.json"))

        answers[:] = ["Yes", "Yes", 500]  # the scheduler's and the node's probes succeed
        assert "The VLM judge failed" in run_snakemake(tmp_path, "smoke", VLM_TABLE, **study)
        table = pd.read_csv(tmp_path / VLM_TABLE)
        assert table.vlm_acc_t.isna().all() and table.acc_t.notna().all()

        answers[:] = ["Yes"]
        run_snakemake(tmp_path, "smoke", VLM_TABLE, **study)
        assert pd.read_csv(tmp_path / VLM_TABLE).vlm_acc_t.tolist() == [1]


def test_only_jobs_that_load_a_model_request_a_gpu_from_slurm(tmp_path, monkeypatch):
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for name, script in FAKE_SLURM_PROGRAMS.items():
        (bin_directory / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (bin_directory / name).chmod(0o755)
    model_job = {"gpu": True, "gpu_model": "h100", "partition": "gpus", "constraint": "80g", "mem_mb": 48000}
    targets = ["results/smoke/mini/collected/rust.safetensors", "results/smoke/tables/config.csv"]
    arguments = [*targets, "--profile", ROOT / "profiles/slurm"]
    command = build_snakemake_command(
        tmp_path, "smoke", *arguments, cores=None, model_job=model_job, threads=999, **TINY_RUST
    )
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    process = start_warm(command[2:], tmp_path, environment={"PATH": f"{bin_directory}:{os.environ['PATH']}"})
    try:
        while process.is_alive() and len(list(bin_directory.glob("*.submitted"))) < 2:
            time.sleep(0.1)
    finally:
        process.kill()
    jobs = [
        file.read_text().partition("--wrap")[0].replace(str(tmp_path), "") for file in bin_directory.glob("*.submitted")
    ]
    [check], [table] = ([job for job in jobs if f"rule_{rule}" in job] for rule in ("check", "table"))
    assert len(jobs) == 2 and all(option in check for option in ("--gpus=h100:1", "-p gpus", "-C 80g", "--mem 48000"))
    assert "--cpus-per-task=999" in check  # more than this machine has
    assert not any(option in table for option in ("--gpus", "-p gpus", "-C"))
