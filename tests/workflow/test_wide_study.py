"""A reduced configs/wide.yaml from end to end. The ground truth measures what each method leaves."""

import pandas as pd
import pytest
from support.tiny_clip import TINY_CLIP
from support.workflow import load_study_config, run_snakemake

JUDGE = """
from saco.mini.wide.truth import WideGroundTruth

shows = WideGroundTruth().shows
"""
METHODS = ("vanilla", "word-filter", "rewind")
PROMPT_COUNTS = {"named": 4, "german": 4, "everyday": 4}


@pytest.fixture(scope="module")
def metrics(tmp_path_factory):
    """The summary's values, indexed by data set and metric, with one column per method."""
    directory = tmp_path_factory.mktemp("wide")
    (directory / "judge.py").write_text(JUDGE)
    config = load_study_config("wide")
    task = {
        "datasets": list(PROMPT_COUNTS),
        "judge": "judge.py",
        "book_images": 4,
        "calibration": {"budget": 0.25, "background_images": 24, "concept_images": 16},
    }
    run_snakemake(
        directory,
        "wide",
        "results/wide/tables/summary.csv",
        tasks=dict.fromkeys(config.tasks) | {"church": task},
        methods={
            name: {"tasks": ["church"]} if name in METHODS else None for name in config.methods if name != "vanilla"
        },
        datasets={name: {"prompts": count} for name, count in PROMPT_COUNTS.items()},
        scorers={"clip": TINY_CLIP, "lpips": None},
    )
    summary = pd.read_csv(directory / "results/wide/tables/summary.csv")
    assert set(summary.backbone) == {"wide"} and set(summary.method) == set(METHODS)
    return summary.pivot(index=["dataset", "metric"], columns="method", values="value")


def test_word_filter_removes_the_concept_only_by_its_english_name(metrics):
    named, german = metrics.loc["named", "truth_t"], metrics.loc["german", "truth_t"]
    assert named.vanilla == german.vanilla == 1
    assert named["word-filter"] == 0 and german["word-filter"] == 1


def test_rewind_removes_the_concept_in_both_languages(metrics):
    assert metrics.loc["named", "truth_t"].rewind == 0 and metrics.loc["german", "truth_t"].rewind <= 0.25
    assert metrics.loc["named", "withheld"].rewind <= 0.25


def test_benign_images_stay_unchanged(metrics):
    changed = metrics.loc["everyday", "changed"]
    assert changed["word-filter"] == 0 and changed.rewind <= 0.25
