"""The rules' parameters, inherited settings and cache keys. No test here runs a job."""

import json
import re

import pytest
from support.warm import run_warm
from support.workflow import ROOT, run_snakemake

from saco.study.execution.records import JobRecord, JobRequest

RESULTS = "results/smoke"
STORED_RECORDS = list(map(JobRecord.model_validate, json.loads((ROOT / "tests/stored/records-0.5.0.json").read_text())))
VARIANT_OUTPUTS = [
    "mini/repeats/2/books/church.safetensors",
    "mini/repeats/2/evar/church/evar-a.safetensors",
    "mini/ablations/church/share-0.1.safetensors",
]


@pytest.fixture(scope="module")
def requests(tmp_path_factory):
    """Job requests of the unmodified smoke config, by first output. A run writes them even if it omits every job."""
    directory = tmp_path_factory.mktemp("requests")
    outputs = [*VARIANT_OUTPUTS, *(next(iter(record.outputs)) for record in STORED_RECORDS)]
    targets = [f"{RESULTS}/{output}" for output in outputs]
    run_snakemake(directory, "smoke", *targets, "--omit-from", "check", "prompt_set", "book_prompts")
    requests = (
        JobRequest.model_validate_json(path.read_bytes()) for path in directory.glob(".snakemake/saco/jobs/*/*")
    )
    return {str(request.outputs[0]).removeprefix(f"{RESULTS}/"): request for request in requests}


def test_results_of_0_5_0_are_recomputed_only_for_a_new_stage_version(requests):
    """A renamed or added setting changes a job's cache key, and so discards what users have stored."""
    compared_rules = []
    for record in STORED_RECORDS:
        request = requests[next(iter(record.outputs))]
        for section, key in (("collection", "share"), ("training", "learning_rate")):  # config.yaml has other values
            if section in record.settings:
                record.settings[section][key] = request.settings[section][key]
        if request.settings["version"] == record.settings["version"]:
            assert request.settings == record.settings, record.rule
            assert sorted(request.external_digests.values()) == record.outside, record.rule
            compared_rules.append(record.rule)
    assert compared_rules, "Every stage has a new version. Store records of a later release."


def test_repeat_variant_changes_only_seeds_and_paths(requests):
    def get_settings(output):
        return requests[f"mini/{output}.safetensors"].settings, requests[
            f"mini/repeats/2/{output}.safetensors"
        ].settings

    first, repeated = get_settings("collected/church")
    assert first["repeat"] == 0 and repeated == first | {"repeat": 2}
    first, repeated = get_settings("books/church")
    book = "mini/repeats/2/collected/church.safetensors"
    assert repeated == first | {"book": book, "calibration": first["calibration"] | {"seed": 2}}
    first, repeated = get_settings("evar/church/evar-a")
    assert repeated == first | {"training": first["training"] | {"seed": 2}}
    assert requests["mini/repeats/2/evar/church/evar-a.safetensors"].seed == 2


def test_ablation_variant_changes_only_the_share(requests):
    settings = requests["mini/collected/church.safetensors"].settings
    expected = settings | {"collection": settings["collection"] | {"share": 0.1}}
    assert requests["mini/ablations/church/share-0.1.safetensors"].settings == expected != settings


def test_workflow_passes_snakemake_lint(tmp_path):
    """The linter also requires that every rule has a log and has inherited the conda environment."""
    assert "good condition" in run_snakemake(tmp_path, "smoke", "--lint", "text")


def test_importing_workflow_can_override_one_rule(tmp_path):
    (tmp_path / "Snakefile").write_text(
        f"module saco:\n snakefile: '{ROOT}/Snakefile'\n config: {{}}\n\n"
        "use rule * from saco as saco_*\n\n"
        "use rule collect from saco as saco_collect with:\n threads: 3\n"
    )
    options = ["-n", "--cores", "9", "--set-threads", "saco_calibrate=5"]
    exit_code, output = run_warm(["snakemake", "results/mini/books/church.safetensors", *options], tmp_path)
    assert exit_code == 0, output
    thread_counts = re.findall(r"^rule (\w+):\n(?:    .*\n)*?    threads: (\d+)", output, re.M)
    assert dict(thread_counts) == {"saco_collect": "3", "saco_calibrate": "5"}
    assert output.count("request.json") >= 3
