"""The wheel, used from an empty directory."""

import compileall
import json
import os
import subprocess
import sys
import sysconfig
import zipfile

import numpy as np
import pytest
import yaml
from PIL import Image
from support.manual import list_code_blocks
from support.tiny_clip import write_tiny_clip
from support.warm import run_warm
from support.workflow import ROOT, TINY_RUST

from saco.mini.wide.truth import WideGroundTruth

TARGET = "results/smoke/tables/table18.csv"


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The wheel's files, extracted and byte-compiled as by pip."""
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", directory], cwd=ROOT, check=True)
    zipfile.ZipFile(next(directory.glob("*.whl"))).extractall(directory / "site")
    compileall.compile_dir(directory / "site", quiet=1)
    return directory / "site"


@pytest.fixture(scope="module")
def run_installed(wheel_directory):
    """A function that runs a module so that `import saco` finds the wheel's files and not this checkout."""

    def run_module(directory, *arguments):
        return run_warm(arguments, directory, environment={"PYTHONPATH": str(wheel_directory)})

    (wheel_directory / "print_snakefile.py").write_text("from saco.launch import SNAKEFILE; print(SNAKEFILE)")
    assert str(wheel_directory) in run_module(wheel_directory.parent, "print_snakefile")[1]
    return run_module


def test_job_imports_the_wheels_package_in_an_environment_without_it(wheel_directory, tmp_path):
    """As under --sdm conda. -S hides an editable installation, and PYTHONPATH keeps the dependencies."""
    (wheel_directory / "installed_beside_saco.py").touch()
    (tmp_path / "probe.py").write_text(
        "import importlib.util, pathlib, saco\n"
        "def write_location(out: pathlib.Path):\n"
        "    assert importlib.util.find_spec('installed_beside_saco') is None\n"
        "    out.write_text(saco.__file__)\n"
    )
    request = {"rule": "probe", "stage": "probe:write_location", "arguments": {"out": "location"}, "is_recorded": False}
    request |= {"results_dir": ".", "wildcards": {}, "settings": {}, "inputs": [], "outputs": []}
    request["external_digests"] = {}
    (tmp_path / "request.json").write_text(json.dumps(request))
    script = wheel_directory / "saco/workflow/workflow_scripts/stage.py"
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{sysconfig.get_path('purelib')}"}
    subprocess.run(
        [sys.executable, "-S", script, "request.json", "log", "1", "False"], cwd=tmp_path, env=environment, check=True
    )
    assert (tmp_path / "location").read_text() == str(wheel_directory / "saco/__init__.py")


def test_saco_run_and_doctor(run_installed, tmp_path):
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(TINY_RUST))
    write_tiny_clip(tmp_path)
    configs = ["--configfile", "configs/smoke.yaml", "own.yaml"]
    exit_code, output = run_installed(tmp_path, "saco", "run", TARGET, "--cores", "1", *configs)
    assert exit_code == 0 and "RUSTY_HEAD" in (tmp_path / TARGET).read_text(), output
    exit_code, output = run_installed(tmp_path, "saco", "doctor", *configs)
    assert exit_code == 0 and "estimate 20 images and 24 more" in output, output


def test_wide_model_loads_and_generates(run_installed, tmp_path):
    exit_code, output = run_installed(tmp_path, "saco", "generate", "ein Fuchs", "--model", "wide", "--out", "fox.png")
    assert exit_code == 0 and WideGroundTruth().shows(np.asarray(Image.open(tmp_path / "fox.png")), "fox"), output


def test_doctor_lists_every_missing_requirement(run_installed, tmp_path, monkeypatch):
    monkeypatch.delenv("DEEPSEEK_API_KEY", raising=False)
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"tasks": {"nudity": {"datasets": ["i2p", "coco"]}}}))
    exit_code, output = run_installed(tmp_path, "saco", "doctor", "--configfile", "configs/paper.yaml", "own.yaml")
    missing = "\n".join(line for line in output.splitlines() if line.startswith("MISSING"))
    assert exit_code == 1 and all(name in missing for name in ("DEEPSEEK_API_KEY", "i2p_benchmark.csv", "--fetch")), (
        output
    )


def test_another_snakefile_uses_ours_as_a_module(run_installed, tmp_path):
    [(_, documented_snippet)] = list_code_blocks(ROOT / "docs/extending.md", "snakemake")
    copy_rule = "rule:\n input: 'saco-results/tables/table8.csv'\n output: 'copy.csv'\n shell: 'cp {input} {output}'\n"
    (tmp_path / "Snakefile").write_text(documented_snippet + copy_rule)
    exit_code, output = run_installed(tmp_path, "snakemake", "--cores", "1", "copy.csv")
    assert exit_code == 0 and "rusty" in (tmp_path / "copy.csv").read_text(), output
