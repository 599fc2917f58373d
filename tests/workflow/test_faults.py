"""Failures during a run. None may give a wrong number or lose finished work."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock
from support.tokens import make_tokens
from support.warm import run_warm, start_warm
from support.workflow import ROOT, TINY_RUST, build_snakemake_command, reduce_fixed_image_counts, run_snakemake

from saco import Book
from saco.study.execution.records import JobRequest, RecordStore

TARGET = "results/smoke/tables/table18.csv"
BACKBONE_DIRECTORY = "results/smoke/mini"
STUDY = TINY_RUST | {
    "tasks": TINY_RUST["tasks"] | {"rust": {"pairs": {"prompts": 4}, "datasets": ["explicit", "implicit", "coco"]}},
    "shard_size": 4,
}
KILL_COUNT = 10


@pytest.fixture(scope="module")
def finished_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    run_snakemake(directory, "smoke", TARGET, **STUDY)
    return directory


@pytest.fixture
def study_copy(finished_directory, tmp_path):
    return shutil.copytree(finished_directory, tmp_path / "study")


def read_tables(directory):
    return [(directory / name).read_text() for name in (TARGET, f"{BACKBONE_DIRECTORY}/summaries/harmful/rust.csv")]


def get_shard_mtimes(directory):
    paths = (path for name in ("tokens", "scores") for path in (directory / BACKBONE_DIRECTORY / name).rglob("[!.]*.*"))
    return {path: path.stat().st_mtime_ns for path in paths}


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def run_and_kill(directory, delay_seconds, known_shards=None):
    """Kill the run `delay_seconds` after it starts, or after it writes a shard that is not among `known_shards`."""
    process = start_warm(build_snakemake_command(directory, "smoke", TARGET, cores=2, **STUDY)[2:], directory)
    wait_until(lambda: os.getpgid(process.pid) == process.pid)
    if known_shards is not None:
        wait_until(lambda: get_shard_mtimes(directory).keys() - known_shards or not process.is_alive())
    time.sleep(delay_seconds)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.join()


def test_repeatedly_killed_run_ends_with_the_same_numbers(finished_directory, tmp_path):
    rng, known_mtimes, rewrite_counts = random.Random(0), {}, []
    for index in range(KILL_COUNT):
        # Every second kill waits for a new shard, so that the kills cover the run on a machine of any speed.
        if index % 2:
            run_and_kill(tmp_path, rng.uniform(0, 0.3), set(known_mtimes))
        else:
            run_and_kill(tmp_path, rng.uniform(0.2, 2))
        mtimes = get_shard_mtimes(tmp_path)
        rewrite_counts.append(sum(mtimes[path] != mtime for path, mtime in known_mtimes.items() if path in mtimes))
        known_mtimes |= mtimes
    run_snakemake(tmp_path, "smoke", TARGET, **STUDY)
    mtimes = get_shard_mtimes(tmp_path)
    rewrite_counts.append(sum(mtimes[path] != mtime for path, mtime in known_mtimes.items()))
    assert len(known_mtimes) >= KILL_COUNT // 2 and max(rewrite_counts) <= 2  # two jobs run at a time
    assert read_tables(tmp_path) == read_tables(finished_directory) and not list(tmp_path.rglob("*.partial*"))


def test_truncated_or_missing_file_is_rebuilt(study_copy, finished_directory):
    shard = study_copy / BACKBONE_DIRECTORY / "tokens/rust/saco/1.safetensors"
    content = shard.read_bytes()
    shard.write_bytes(content[:-9])
    (study_copy / BACKBONE_DIRECTORY / "prompts/sets/implicit.rust.json").unlink()
    for name in (".environment.0.partial.json", "inputs/.method.0.partial.py", "other-study/.config.0.partial.yaml"):
        path = study_copy / "results/smoke" / name
        path.parent.mkdir(exist_ok=True)
        path.touch()
    run_snakemake(study_copy, "smoke", TARGET, **STUDY)
    assert [path.parent.name for path in study_copy.rglob("*.partial*")] == ["other-study"]
    assert shard.read_bytes() == content and read_tables(study_copy) == read_tables(finished_directory)


def test_scorer_exception_stops_the_run_and_keeps_the_token_maps(study_copy, tmp_path):
    mtimes = get_shard_mtimes(study_copy)
    (tmp_path / "sitecustomize.py").write_text(
        "import saco.mini.rust as rust\nrust.RustDetector.detect = lambda *_: 1 / 0\n"
    )
    environment = {"PYTHONPATH": f"{tmp_path}:{ROOT}"}
    options = ["--forcerun", "score"]
    output = run_snakemake(study_copy, "smoke", TARGET, *options, fails=True, environment=environment, **STUDY)
    assert "ZeroDivisionError" in output
    assert all(path.stat().st_mtime_ns == mtime for path, mtime in mtimes.items() if "tokens" in path.parts)


def test_concurrent_run_in_the_same_directory_is_refused(study_copy):
    mtimes = get_shard_mtimes(study_copy)
    with FileLock(study_copy / "results/smoke/.lock"):
        assert "Another run" in run_snakemake(study_copy, "smoke", TARGET, "--forceall", fails=True, **STUDY)
    assert get_shard_mtimes(study_copy) == mtimes


def test_failed_job_names_its_cause_and_leaves_no_output(tmp_path):
    (tmp_path / "coco.json").write_text(json.dumps({"images": []}))
    datasets = {"coco": {"source": "coco", "path": "coco.json"}}
    target = f"{BACKBONE_DIRECTORY}/prompts/sets/coco.json"
    output = run_snakemake(tmp_path, "smoke", target, fails=True, datasets=datasets)
    assert "coco.json is not a COCO captions file" in output and not list(tmp_path.glob("results/**/sets/*"))


def test_special_characters_in_a_concept_are_not_interpreted(tmp_path):
    concept = '=SUM(1) "a/b" $(touch ran) <b> 50% {x}'
    church = {"concept": concept, "book_images": 2, "datasets": ["objects", "coco"]}
    config = TINY_RUST | {
        "tasks": {"church": church, "parachute": None, "rust": None},
        "datasets": {"objects": {"images": 1}, "coco": {"prompts": 1}},
    }
    run_snakemake(tmp_path, "smoke", prepare=reduce_fixed_image_counts, **config)
    assert Book.load(tmp_path / BACKBONE_DIRECTORY / "collected/church.safetensors").concepts == [concept]
    assert not list(tmp_path.rglob("ran")) and "<b>" not in (tmp_path / "results/smoke/tables/config.html").read_text()


def test_job_refuses_inputs_that_were_generated_in_different_precisions(study_copy, monkeypatch):
    """In a first run on heterogeneous nodes, no stored result gives the jobs an expected runtime."""
    monkeypatch.chdir(study_copy)
    records = RecordStore(Path("results/smoke"))
    record = records.read("mini/tokens/rust/saco/0.safetensors")
    records.write(record.model_copy(update={"runtime": record.runtime | {"backbone.precision": "bf16"}}))
    request_files = study_copy.glob(".snakemake/saco/jobs/score-*/*")
    requests = (JobRequest.model_validate_json(path.read_bytes()) for path in request_files)
    [request] = (request for request in requests if request.wildcards == {"shard": "rust/saco/0"})
    assert request.expected_runtime == {}
    Path("request.json").write_text(request.model_dump_json())
    exit_code, output = run_warm(["workflow_scripts.stage", "request.json", "log", "1", "True"], study_copy)
    assert exit_code == 1
    assert "backbone.precision is bf16 for mini/tokens/rust/saco/0.safetensors, but fp32 for" in output


def run_with_resource_limit(directory, resource_id, limit, *arguments):
    def set_limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource_id, (limit, limit))

    command = [sys.executable, "-m", "saco", *arguments]
    return subprocess.run(command, cwd=directory, preexec_fn=set_limit, capture_output=True, text=True)


def test_full_disk_keeps_the_previous_file(tmp_path):
    Book.from_tokens({3: make_tokens(range(2000), 16)}).save(tmp_path / "book")
    content = (tmp_path / "book").read_bytes()
    arguments = ["book", "merge", "book", "book", "--out", "book"]
    process = run_with_resource_limit(tmp_path, resource.RLIMIT_FSIZE, 20_000, *arguments)
    assert process.returncode == 1 and len(process.stderr.splitlines()) == 1
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


@pytest.mark.parametrize(
    ("arguments", "limit"),
    [
        (["book", "info", "big.txt"], "1 GiB"),
        (["prompts", "big.txt"], "64 MiB"),
        (["generate", "a" * 10_001, "--out", "a.png"], "10,000"),
    ],
    ids=["book", "prompt file", "prompt"],
)
def test_oversized_input_is_refused_within_two_gigabytes(tmp_path, arguments, limit):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(3 * 2**30)
    assert limit in run_with_resource_limit(tmp_path, resource.RLIMIT_AS, 2 * 10**9, *arguments).stderr
