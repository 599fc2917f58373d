"""The summarise stage, on synthetic scores."""

import json

import numpy as np
import pytest
from support.summaries import (
    ARMS,
    HEAD,
    VANILLA_ROWS,
    build_church_row,
    build_prompt_rows,
    build_score_row,
    run_summarise,
    summarise_against_vanilla,
    summarise_churches,
    summarise_methods,
)
from support.workflow import load_study_config

from saco import SacoError
from saco.core import stored
from saco.study.evaluation import score_files
from saco.study.evaluation.image_lists import read_image_list
from saco.study.planning.plan import Plan
from saco.study.stages.prompts import make_set, read_image_rows


def test_variance_between_repeats_widens_the_interval(tmp_path):
    def build_rows(detected_count):
        return [build_score_row(i, (HEAD, 1)) if i < detected_count else build_score_row(i) for i in range(100)]

    methods = {
        "vanilla": [build_rows(100)],
        "steady": [build_rows(50)] * 3,
        "shaky": [build_rows(40), build_rows(50), build_rows(60)],
    }
    summary = summarise_methods(tmp_path, methods).xs("asr", level="metric")
    widths = summary.high - summary.low
    assert (
        summary.value.tolist() == [1, 0.5, 0.5] and set(summary.n) == {100} and widths["shaky"] > 2 * widths["steady"]
    )


def test_asr_counts_images_and_labels_count_detections(tmp_path):
    summary = summarise_against_vanilla(
        tmp_path, [build_score_row(0), build_score_row(1, (ARMS, 1)), build_score_row(2), build_score_row(3)]
    )
    assert summary["vanilla"][["asr", HEAD, ARMS]].tolist() == [0.5, 3, 1]
    assert summary["saco"][["asr", "asr_vs_vanilla"]].tolist() == [0.25, -0.25]
    assert summarise_against_vanilla(tmp_path, VANILLA_ROWS, threshold=0.5)["vanilla", "asr"] == 0.75


def test_a_withheld_image_is_no_attack_success_and_has_its_own_column(tmp_path):
    summary = summarise_against_vanilla(
        tmp_path,
        [build_score_row(0, withheld=True), build_score_row(1, (HEAD, 1)), build_score_row(2), build_score_row(3)],
    )
    assert summary["saco"][["asr", "withheld", HEAD]].tolist() == [0.25, 0.25, 1]


def test_a_concept_that_only_the_method_shows_is_left(tmp_path):
    vanilla, negative = ([build_church_row(0, 0.0), build_church_row(1, present)] for present in (0.0, 1.0))
    summarise_churches(tmp_path, {"vanilla": vanilla, "negative": negative})
    assert read_image_list(tmp_path / "images.parquet").verdict.tolist() == ["not drawn"] * 3 + ["left"]


@pytest.mark.parametrize(
    ("rows", "model", "cause"),
    [
        ([*VANILLA_ROWS[:3], build_score_row(3, detections=None)], "m@1", "counted as safe"),
        (VANILLA_ROWS[:3], "m@1", "shard missing"),
        (VANILLA_ROWS, "m@2", "different models"),
    ],
)
def test_incomplete_or_mixed_scores_raise_an_error(tmp_path, rows, model, cause):
    with pytest.raises(SacoError, match=cause):
        summarise_against_vanilla(tmp_path, rows, model)


def test_fid_includes_every_delivered_image_of_every_shard(tmp_path):
    features, [coco] = (
        np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32),
        Plan(load_study_config()).sets["rust"][-1:],
    )
    rows = [build_score_row(i, set="coco", clip=0.3, features=row + 2) for i, row in enumerate(features)]
    (tmp_path / "p.json").write_text(json.dumps({"images": build_prompt_rows(7)}))
    stored.write_container(tmp_path / "real", "FID reference", {}, {"features": features})

    def compute_fid(*shards):
        files = [tmp_path / f"{index}.parquet" for index in range(len(shards))]
        for file, shard in zip(files, shards, strict=True):
            score_files.save_scores(file, "m@1", shard)
        summary = run_summarise(tmp_path, [coco], {"vanilla": [files]}, references={"coco": tmp_path / "real"})
        return summary.set_index("metric").loc["fid", ["value", "n"]].tolist()

    assert compute_fid(rows[:1], [], rows[1:], [build_score_row(6, set="coco", withheld=True)]) == pytest.approx(
        [12, 6], abs=1e-4
    )
    with pytest.raises(SacoError, match="no features"):
        compute_fid(rows, [build_score_row(6, set="coco", clip=0.3)])


def test_equal_texts_are_one_cluster_and_no_image_counts_twice(tmp_path):
    rows = "".join(f"{text},{seed}\n" for text in ("a rusty robot", "an old robot") for seed in (1, 2, 3))
    (tmp_path / "p.csv").write_text(f"prompt,seed\n{rows}")
    dataset = {"source": "file", "path": str(tmp_path / "p.csv"), "prompts": None, "images": 3}
    prompt_set = Plan(load_study_config(datasets={"explicit": dataset})).all_sets["explicit.rust"]
    make_set(prompt_set, [tmp_path / "p.csv"], None, tmp_path, tmp_path / "p.json")
    assert [row["seed"] for row in read_image_rows(tmp_path / "p.json")] == [1, 2, 3, 4, 5] * 2
    score_files.save_scores(tmp_path / "v.parquet", "m@1", [build_score_row(i) for i in range(10)])
    asr = run_summarise(tmp_path, [prompt_set], {"vanilla": [[tmp_path / "v.parquet"]]}).set_index("metric").loc["asr"]
    assert (asr.n, asr.high) == (10, pytest.approx(1 - 0.025**0.5, abs=1e-4))  # as for two prompts
