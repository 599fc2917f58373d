"""The benchmarks run at a small size. No timing is asserted."""

import subprocess
import sys
from unittest.mock import Mock

import pytest
from support.fake_gpu import FAKE_DEVICE, fake_gpu
from support.workflow import ROOT, load_study_config

from benchmarks import engine, gpu, precision, workflow
from saco.infinity import attention
from saco.methods.base import RECIPES
from saco.methods.baselines.word_filter import WordFilter
from saco.study.planning.plan import Plan

FAKE_OFFICIAL_CODE = """
def build(model):
    return lambda prompts, last_scale: model.start(prompts, range(len(prompts)), None, last_scale).finish()
"""
SMALL_ENGINE_OPTIONS = ["--entries", "100", "--concepts", "2", "--repeats", "1"]


def run_benchmark(name, *arguments):
    """Return the output of a benchmark, run without the packages that a GPU server lacks."""
    script = (
        "import runpy, sys; sys.modules.update(dict.fromkeys('pandas pydantic snakemake open_clip pytest'.split()))\n"
        f"runpy.run_module('benchmarks.{name}', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, *arguments]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_the_engine_benchmark_runs_on_the_cpu(tiny, tmp_path):
    official_path = tmp_path / "official.py"
    official_path.write_text(FAKE_OFFICIAL_CODE)
    options = ["--model", tiny.directory, "--device", "cpu", "--precision", "bf16", "--batches", "1", "2"]
    output = run_benchmark("engine", *options, *SMALL_ENGINE_OPTIONS, "--official", official_path)
    for expected in (
        "the goldens",
        "full size",
        "6x6",
        "SaCo against",
        "Rewind against",
        "batch 2 against the official code",
        "stopped there",
    ):
        assert expected in output


def test_the_engine_benchmark_takes_its_gpu_branches(tiny, monkeypatch, capsys):
    options = ["--model", str(tiny.directory), "--device", "cuda", "--batches", "2"]
    monkeypatch.setattr(sys, "argv", ["engine", *options, *SMALL_ENGINE_OPTIONS])
    with fake_gpu():
        engine.main()
    assert "GB with T5" in capsys.readouterr().out


def test_the_gpu_check_runs_every_method_and_names_those_that_fail(tiny, monkeypatch, capsys):
    options = ["--model", str(tiny.directory), "--device", "cuda", "--batch-size", "2", "--skip-parity"]
    monkeypatch.setattr(sys, "argv", ["gpu", *options])
    monkeypatch.setattr(WordFilter, "rewrite", Mock(side_effect=RuntimeError("device-side assert")))
    with fake_gpu(), pytest.raises(SystemExit, match=r"^Failed checks: word-filter\.$"):
        gpu.main()
    reported_checks = {line.split(":")[0].split(",")[0] for line in capsys.readouterr().out.splitlines()}
    assert reported_checks >= {
        *set(RECIPES) - {"checkpoint", "combined", "images", "plugin"},
        "collection",
        "calibration",
    }


def test_the_full_size_check_detects_a_wrong_kernel(mini, monkeypatch):
    apply_rope = attention._apply_rope

    def apply_wrong_rope_on_gpu(vectors, rotation):
        return apply_rope(vectors, rotation.flip(0) if vectors.is_cuda else rotation)

    monkeypatch.setattr(attention, "_apply_rope", apply_wrong_rope_on_gpu)
    with fake_gpu(), pytest.raises(SystemExit, match=r"wrong on this device.* rms error of logits"):
        precision.check_full_size(mini.spec, FAKE_DEVICE)


@pytest.mark.parametrize(("images_per_prompt", "shard_count"), [(2, 4), (20, 40)])
def test_the_workflow_benchmark_grows_tenfold_in_full_shards(images_per_prompt, shard_count):
    plan = Plan(load_study_config(**workflow.build_mini_config(images_per_prompt)))
    shards = [shard for run in plan.runs.values() for shard in run]
    sizes = [sum(shard_slice.stop - shard_slice.start for shard_slice in shard.slices) for shard in shards]
    assert sizes == [200] * shard_count


def test_the_matching_benchmark_finds_identical_matches():
    assert run_benchmark("matching", "--entries", "30000", "--tokens", "100").count("identical matches") == 3
