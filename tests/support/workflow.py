"""Runs the workflow as a user does."""

import re
import sys
from collections import Counter
from pathlib import Path

import yaml

from saco.study.config.layers import merge_with_defaults
from saco.study.config.study import validate_config
from saco.study.planning.jobs import VERSIONS
from saco.study.stages import cost, overlap
from support.tiny_clip import TINY_CLIP, write_tiny_clip
from support.warm import run_warm

ROOT = Path(__file__).parents[2]
# Overrides of configs/smoke.yaml that leave the rust task, with vanilla and SaCo.
ONLY_RUST = {
    "tasks": {"church": None, "parachute": None},
    "methods": dict.fromkeys(["negative", "slvar-max", "evar-a", "word-filter", "scale-erasure", "checker", "rewind"]),
}
TINY_RUST = ONLY_RUST | {"scorers": {"clip": TINY_CLIP}}


def load_study_config(*names, **overrides):
    """Return the validated config of the default study, merged with the named files of configs/ and `overrides`."""
    layers = (yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text()) for name in names)
    return validate_config(merge_with_defaults(*layers, overrides))


def build_snakemake_command(directory, config_name, *arguments, cores=1, **overrides):
    """Write `overrides` to `directory`, and return the command. With `cores=None`, it has no --cores option.

    The default is one core, because each further worker loads the models again and the tests run in parallel.
    """
    if overrides.get("scorers", {}).get("clip") == TINY_CLIP:
        write_tiny_clip(directory)
    (directory / "own.yaml").write_text(yaml.safe_dump(overrides or {"threads": 1}, sort_keys=False))
    command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", *arguments]
    if cores is not None:
        command += ["--cores", str(cores)]
    return [*command, "--configfile", ROOT / "configs" / f"{config_name}.yaml", "own.yaml"]


def run_snakemake(directory, config_name, *arguments, fails=False, environment=None, prepare=None, **overrides):
    """Return the output. `environment` and `prepare` are those of `run_warm`."""
    command = build_snakemake_command(directory, config_name, *arguments, **overrides)
    exit_code, output = run_warm(command[2:], directory, prepare, environment)
    assert (exit_code != 0) == fails, output[-6000:]
    return output


def get_planned_jobs(directory, config_name, *targets, **options):
    """Return the rule and first output of each job that a run would start, except `check`."""
    output = run_snakemake(directory, config_name, *targets, "-n", **options)
    jobs = re.findall(r"^(?:local)?rule (\w+):\n(?:    input: .*\n)?    output: ([^,\n]+)", output, re.M)
    return [(rule, first_output) for rule, first_output in jobs if rule != "check"]


def count_jobs_by_rule(jobs):
    return Counter(rule for rule, _ in jobs)


def reduce_fixed_image_counts():
    """Use it as `prepare`. No config key sets the sample sizes of these two stages."""
    cost.IMAGE_COUNT = 1
    overlap.IMAGE_COUNT = 4


def increment_stage_version(stage):
    """Use it as `prepare`, through `functools.partial`."""
    VERSIONS[stage] += 1
