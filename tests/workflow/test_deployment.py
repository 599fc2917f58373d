"""Opt-in: the smoke study's rust task on a real Slurm, and in a conda environment, compared with a local run.

SACO_TEST_SLURM=1 needs root and Debian's slurm-wlm, munge and iproute2. SACO_TEST_CONDA=1 needs conda.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from support.workflow import ONLY_RUST, ROOT, build_snakemake_command, run_snakemake

TARGETS = ["results/smoke/tables/table18.csv", "results/smoke/tables/table11.csv"]


def read_tables(directory):
    return [(directory / target).read_text() for target in TARGETS]


@pytest.fixture(scope="module")
def local_tables(tmp_path_factory):
    directory = tmp_path_factory.mktemp("local")
    run_snakemake(directory, "smoke", *TARGETS, **ONLY_RUST)
    return read_tables(directory)


@pytest.mark.skipif(not os.environ.get("SACO_TEST_SLURM"), reason="set SACO_TEST_SLURM=1")
def test_slurm_gives_the_local_tables(local_tables, tmp_path):
    # This cluster has no accounting database for the default sacct to query.
    options = [
        "--profile",
        ROOT / "profiles/slurm",
        "--slurm-status-command",
        "squeue",
        "--slurm-init-seconds-before-status-checks",
        "2",
    ]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch).chmod(0o755)
        cluster = ["unshare", "-nm", "bash", ROOT / "tests/support/one_node_slurm.sh", scratch]
        command = build_snakemake_command(tmp_path, "smoke", *TARGETS, *options, **ONLY_RUST)
        subprocess.run([*cluster, *command], cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=True)
    assert read_tables(tmp_path) == local_tables


@pytest.mark.skipif(not os.environ.get("SACO_TEST_CONDA"), reason="set SACO_TEST_CONDA=1")
def test_conda_gives_the_local_tables(local_tables, tmp_path):
    assert "Activating conda environment" in run_snakemake(tmp_path, "smoke", *TARGETS, "--sdm", "conda", **ONLY_RUST)
    assert read_tables(tmp_path) == local_tables
