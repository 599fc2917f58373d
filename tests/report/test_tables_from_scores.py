"""Tables, captions and comparisons, built from synthetic scores."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.summaries import (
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
from saco.report import paper_tables
from saco.report.comparison import describe_incomparability
from saco.report.formats import Table, write_table
from saco.report.leaderboard import build_leaderboard, build_task_table
from saco.report.method_comparison import compare_methods
from saco.report.sources import ReportData
from saco.study.evaluation import score_files
from saco.study.evaluation.image_lists import read_image_list
from saco.study.execution.terminal import format_final_summary
from saco.study.planning.plan import Plan
from saco.study.planning.tables import TableSpec


def build_table(directory, layout, config=None, task="rust"):
    files = {"summaries": [directory / "o.csv"], "values": [directory / "values.parquet"]}
    return layout(
        ReportData(TableSpec(title="", layout=layout.__name__, task=task, **files), config or load_study_config())
    )


def test_ruined_or_withheld_images_score_zero(tmp_path):
    def build_rows(*detections, **columns):
        return [[build_score_row(i, *detections, **{"rest": 0.3, "ruined": 0.0} | columns) for i in range(30)]]

    half = [build_rows()[0][:15] + build_rows((HEAD, 1))[0][15:]]
    destructive_methods = {
        "blank": build_rows(ruined=1.0),
        "garbled": build_rows(rest=0.2),
        "refuser": build_rows(withheld=True),
    }
    summarise_methods(
        tmp_path, {"vanilla": build_rows((HEAD, 1)), **destructive_methods, "half": half, "good": build_rows()}
    )
    spec = TableSpec(title="", layout="leaderboard", values=[tmp_path / "values.parquet"])
    leaderboard = build_leaderboard(ReportData(spec, load_study_config())).to_numeric_frame().set_index("method")
    assert leaderboard.score.to_dict() == {"good": 1, "half": 0.5, "vanilla": 0} | dict.fromkeys(destructive_methods, 0)
    assert (
        list(leaderboard.index[:2]) == ["good", "half"]
        and leaderboard.removed["blank"] == 1
        and leaderboard.score_n["good"] == 30
    )
    verdicts = read_image_list(tmp_path / "images.parquet").groupby("method").verdict.unique().map(list).to_dict()
    assert [verdicts[name] for name in ("blank", "refuser", "half")] == [["damaged"], ["withheld"], ["removed", "left"]]

    compare_methods(spec.values, spec.values, [], tmp_path / "pairs.csv")
    pairs = pd.read_csv(tmp_path / "pairs.csv").query("task == 'rust' and dataset == 'explicit' and metric == 'clean'")
    assert list(pairs)[:10] == ["task", "dataset", "metric", "method", "other", "difference", "low", "high", "p", "n"]
    pairs = pairs.set_index(["method", "other"])
    assert len(pairs) == 30 and pairs.difference["good", "half"] == 0.5 == -pairs.difference["half", "good"]
    assert pairs.p_unadjusted["good", "half"] == pytest.approx(0.5**15, rel=1e-4) and pairs.p["blank", "garbled"] == 1
    assert pairs.p["good", "half"] == pytest.approx(0.5**15 * 15 / 9, rel=1e-4)  # 9 of 15 pairs are as significant


def test_withheld_removed_and_delivered_share_one_denominator(tmp_path):
    vanilla = [build_church_row(index, float(index < 4)) for index in range(10)]
    checker = [
        build_score_row(0, withheld=True),
        build_score_row(1, withheld=True),
        build_church_row(2, 0.0),
        *vanilla[3:],
    ]
    metrics = summarise_churches(tmp_path, {"vanilla": vanilla, "checker": checker})["checker"]
    assert metrics[["acc_t", "truth_t", "left", "withheld"]].tolist() == [0.1, 0.1, 0.25, 0.2]
    row = build_table(tmp_path, build_leaderboard, task=None).to_numeric_frame().set_index("method").loc["checker"]
    assert row[["removed", "shown", "withheld", "clean"]].tolist() == [0.25, 0.25, 0.5, 0.25]


def test_the_final_summary_reports_the_absence_of_benign_images(tmp_path):
    summarise_churches(tmp_path, {"vanilla": [build_church_row(0, 1.0)]})
    write_table(build_table(tmp_path, build_leaderboard, task=None), tmp_path / "leaderboard", "mini", "CLIP")
    message = format_final_summary(tmp_path, tmp_path / "leaderboard.csv")
    assert "no benign image" in message and "intact" not in message


@pytest.mark.parametrize(
    "layout",
    [build_leaderboard, build_task_table, paper_tables.build_object_removal_table, paper_tables.build_judge_table],
)
@pytest.mark.parametrize("method", ["saco", "checker"])
def test_a_caption_describes_only_what_its_table_contains(tmp_path, layout, method):
    rows = [build_church_row(index, 1.0) for index in range(3)]
    summarise_churches(tmp_path, {"vanilla": rows, "saco": rows, method: rows})
    table = build_table(tmp_path, layout, task="church")
    caption, header = " ".join(table.notes), [column.title for column in table.get_display().columns]
    assert len(set(table.notes)) == len(table.notes) and "objects (objects)" in caption
    has_shared_judge = "ACC target" in header and "checker" in set(table.frame.method)
    assert ("also labels images for checker. A second judge gives Left." in caption) == has_shared_judge
    assert ("second judge" in caption) == has_shared_judge
    assert ("coco (mini-benign)" in caption) == (layout is paper_tables.build_object_removal_table)
    assert ("There is no benign image" in caption) == ("Score" in header) and "intact" not in caption


def test_a_method_that_withholds_everything_has_no_detections(tmp_path):
    summarise_methods(
        tmp_path, {"vanilla": [VANILLA_ROWS], "checker": [[build_score_row(i, withheld=True) for i in range(4)]]}
    )
    table = build_table(
        tmp_path, paper_tables.build_detection_table, load_study_config(tasks={"rust": {"datasets": ["explicit"]}})
    )
    row = table.to_numeric_frame().set_index("method").loc["checker"]
    assert row[[HEAD, "total", "images", "asr", "withheld"]].tolist() == [0, 0, 4, 0, 1]
    assert not any("empty" in note for note in table.notes)


def test_changed_and_clip_are_measured_against_vanilla(tmp_path):
    rng = np.random.default_rng(0)
    scores = {"vanilla": rng.normal(0.3, 0.03, 10)}
    scores |= {"same": scores["vanilla"], "worse": scores["vanilla"] - rng.normal(0.02, 0.005, 10)}
    (tmp_path / "p.json").write_text(json.dumps({"images": build_prompt_rows(10)}))
    for name, values in scores.items():
        columns = {"set": "coco", "edited": name == "same", "digest": "other" if name == "worse" else "d"}
        rows = [build_score_row(index, clip=value, **columns) for index, value in enumerate(values)]
        score_files.save_scores(tmp_path / f"{name}.parquet", "m@1", rows)
    runs = {name: [[tmp_path / f"{name}.parquet"]] for name in scores}
    summary = run_summarise(tmp_path, Plan(load_study_config()).sets["rust"][-1:], runs).query("dataset == 'coco'")
    assert summary[summary.metric == "changed"].value.tolist() == [0, 0, 1]
    compare_methods([tmp_path / "values.parquet"], [tmp_path / "values.parquet"], [], tmp_path / "pairs.csv")
    pairs = pd.read_csv(tmp_path / "pairs.csv").query("task == 'rust' and metric == 'clip' and other == 'vanilla'")
    same, worse = (pairs.set_index("method").loc[name] for name in ("same", "worse"))
    assert same[["low", "high", "p"]].tolist() == [0, 0, 1] and worse.p < 1e-5
    assert worse.p_unadjusted == pytest.approx(stats.ttest_rel(scores["worse"], scores["vanilla"]).pvalue, rel=1e-4)


def test_a_comparison_requires_the_papers_backbone_scorer_and_prompts():
    paper, cell = load_study_config("paper"), ("church", "objects", "acc_t")
    assert describe_incomparability(paper, "infinity-2b@1", *cell) == ""
    assert "backbone" in describe_incomparability(paper, "mini@1", *cell)
    assert "scorer" in describe_incomparability(load_study_config(), "infinity-2b@1", *cell)
    assert "prompt set" in describe_incomparability(paper, "infinity-2b@1", "nudity", "i2p", "BUTTOCKS_EXPOSED")


def test_user_text_is_escaped_in_every_format(tmp_path):
    texts = ["=SUM(1)", "<b>x</b>", r"50% & \input{x} $a_b$", "a|b", "教"]
    write_table(Table("T", pd.DataFrame({"name": texts, "value": -0.5})), tmp_path / "t", "mini", "CLIP")
    written = {suffix: (tmp_path / f"t.{suffix}").read_text() for suffix in ("csv", "md", "tex", "html")}
    assert (
        "'=SUM(1),-0.5" in written["csv"] and r"a\|b" in written["md"] and "<b>" not in written["md"] + written["html"]
    )
    assert r"50\% \& \textbackslash{}input\{x\} \$a\_b\$" in written["tex"] and written["tex"].isascii()
    assert all("mini" in text and "CLIP" in text for text in written.values())


def test_summaries_of_an_earlier_version_name_the_remedy(tmp_path):
    summarise_against_vanilla(tmp_path, VANILLA_ROWS)
    path = tmp_path / "values.parquet"
    score_files.save_scores(path, "m@1", score_files.load_scores([path]).drop(columns="kind"))
    with pytest.raises(SacoError, match="--forcerun summarise"):
        compare_methods([path], [path], [], tmp_path / "pairs.csv")
