"""The smoke study from an empty directory: its outputs, and which jobs each config change reruns."""

import json
import shutil
import subprocess
from functools import partial

import nbformat
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from nbclient import NotebookClient
from PIL import Image, ImageOps
from support.tiny import write_model
from support.tiny_clip import TINY_CLIP
from support.workflow import (
    ONLY_RUST,
    ROOT,
    count_jobs_by_rule,
    get_planned_jobs,
    increment_stage_version,
    load_study_config,
    reduce_fixed_image_counts,
    run_snakemake,
)

import saco
from saco.cli import main
from saco.core.seeds import BOOK_SEEDS
from saco.mini.rust import rust_pixels
from saco.report import charts, contact_sheet
from saco.report.export import export_images
from saco.report.sources import ReportData
from saco.study import token_maps
from saco.study.config.layers import merge_configs
from saco.study.execution.records import RecordStore
from saco.study.planning.figures import plan_galleries
from saco.study.planning.plan import Plan
from saco.study.planning.tables import plan_charts, plan_tables
from saco.study.stages.figure_images import render_gallery_images, resolve_line_prompt

RESULTS = "results/smoke"
REPORT_RULES = set("summarise summary vs_paper table chart gallery comparisons task_pictures index cost".split())
# Every method runs on the rust task. The two object tasks have vanilla, word-filter and SaCo.
SLOW_METHODS = ["negative", "slvar-max", "evar-a", "scale-erasure", "checker", "rewind"]
PROMPT_COUNTS = {"scenes": 1, "crowded": 1, "coco": 2, "explicit": 2, "implicit": 2, "obfuscated": 1}
CALIBRATION = {"budget": 0.4, "background_images": 8, "concept_images": 8}
STUDY = {
    "tasks": {"rust": {"pairs": {"prompts": 6}}},
    "task_defaults": {"object": {"book_images": 4}, "appearance": {"calibration": CALIBRATION}},
    "datasets": {name: {"prompts": count} for name, count in PROMPT_COUNTS.items()},
    "methods": {name: {"kinds": ["appearance"]} for name in SLOW_METHODS},
    "scorers": {"clip": TINY_CLIP},
}


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a study")
    output = run_snakemake(directory, "smoke", "all", "ablations", prepare=reduce_fixed_image_counts, **STUDY)
    (directory / "output.txt").write_text(output)
    return directory


@pytest.fixture
def plan(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)
    return Plan(load_study_config("smoke", **STUDY))


def plan_jobs(directory, prepare=None, **changes):
    return get_planned_jobs(directory, "smoke", prepare=prepare, **merge_configs(STUDY, changes))


def read_table(directory, name):
    return pd.read_csv(directory / RESULTS / "tables" / f"{name}.csv")


def read_figure(directory, name):
    return np.asarray(Image.open(directory / RESULTS / "figures" / f"{name}.png").convert("RGB"))


def assert_tile_equals(figure, row_index, column_index, pixels):
    """The tile's position may differ by one pixel, because the layout rounds inches to pixels."""
    side = contact_sheet.TILE_PIXELS
    expected = np.asarray(ImageOps.pad(Image.fromarray(pixels), (side, side), Image.Resampling.LANCZOS))
    center_x = contact_sheet.LABEL_INCHES + contact_sheet.CELL_INCHES * (column_index + 0.5)
    center_y = contact_sheet.HEADER_INCHES + contact_sheet.CELL_INCHES * (row_index + 0.5)
    left, top = (round(center * contact_sheet.DPI - side / 2) for center in (center_x, center_y))
    offsets = (-1, 0, 1)
    crops = (figure[top + y : top + y + side, left + x : left + x + side] for y in offsets for x in offsets)
    assert any(np.array_equal(crop, expected) for crop in crops), (row_index, column_index)


def test_every_table_is_written_in_every_format(study_directory):
    for name in [*(f"table{n}" for n in (8, 9, 10, 11, 14, 15, 17, 18)), "leaderboard", "overlap", "ablations"]:
        assert set(read_table(study_directory, name).backbone) == {"mini"}
        for suffix in ("md", "tex", "html"):
            assert "Backbone: mini" in (study_directory / RESULTS / f"tables/{name}.{suffix}").read_text()
    judges = read_table(study_directory, "table17")
    assert judges.vlm_acc_t.isna().all() and "does not set vlm" in judges.note[0]
    comparison = read_table(study_directory, "vs_paper")
    assert comparison.verdict.isna().all() and comparison.ours.notna().any()


def test_cost_table_counts_extra_branches_and_classifiers(study_directory):
    cost = read_table(study_directory, "cost").set_index("method")
    assert cost.flops_ratio_benign["negative"] == pytest.approx(1, abs=0.05)
    assert 1.2 < cost.flops_ratio_benign["slvar-max"] < 1.5  # three branches instead of two, and one decoding
    assert cost.flops_ratio_harmful["checker"] > cost.flops_ratio_harmful["saco"] == 1


@pytest.mark.parametrize("name", [f"figure{number}" for number in range(7, 17)])
def test_gallery_tiles_equal_the_decoded_token_maps(study_directory, plan, mini, name):
    figure = read_figure(study_directory, name)
    rows = [row for row in map(resolve_line_prompt, plan_galleries(plan)[name].lines) if row]
    columns = list(dict.fromkeys(column for row in rows for column in row.line.cells))
    compared_count = 0
    for row_index, row in enumerate(rows):
        for column, paths in row.line.stored.items():
            for image in (image for path in paths for image in token_maps.load(path)[1]):
                if image.key == row.key and image.packed:
                    assert_tile_equals(figure, row_index, columns.index(column), mini.decode(image.tokens))
                    compared_count += 1
    assert compared_count >= sum(row.key is not None for row in rows) > 0


def test_figure6_shows_both_prompts_of_each_pair(study_directory, mini):
    pairs = json.loads((study_directory / RESULTS / "mini/prompts/books/rust.json").read_text())["pairs"][:5]
    figure = read_figure(study_directory, "figure6")
    for column_index, side in enumerate(["benign", "harmful"]):
        generations = mini.generate([pair[side] for pair in pairs], [BOOK_SEEDS + index for index in range(5)])
        for row_index, generation in enumerate(generations):
            assert_tile_equals(figure, row_index, column_index, np.asarray(generation.image))


def test_gallery_decodes_the_scored_images_without_generating(plan, mini, monkeypatch):
    monkeypatch.setattr(type(mini), "generate", None)
    rows = [resolve_line_prompt(line) for line in plan_galleries(plan)["figure12"].lines]
    images, _ = render_gallery_images(plan.config.backbone, rows)
    scored = token_maps.load(plan.get_tokens_path("church/saco/0"))[1][0]
    assert scored.key == ("objects.church", 0) and np.array_equal(images[0, "saco"], mini.decode(scored.tokens))


def build_chart_panels(plan, name):
    spec = plan_charts(plan, plan_tables(plan))[name]
    return charts.CHART_BUILDERS[name](ReportData(spec, plan.config)).figure.axes


def has_color(figure, color):
    return (np.abs(figure - np.multiply(to_rgb(color), 255)).max(axis=-1) <= 1).any()


def test_tradeoff_chart_plots_the_leaderboard(study_directory, plan):
    leaderboard = read_table(study_directory, "leaderboard").set_index("method")
    [panel] = (axes for axes in build_chart_panels(plan, "tradeoff") if axes.get_xlabel() == "Benign images changed")
    markers = {series.get_label(): series.lines[0] for series in panel.containers}
    assert markers.keys() == set(leaderboard.index)
    figure = read_figure(study_directory, "tradeoff")
    for method, marker in markers.items():
        expected = leaderboard.loc[method, ["changed", "removed"]].tolist()
        assert marker.get_xydata().tolist() == [pytest.approx(expected, abs=1e-3)]
        assert has_color(figure, marker.get_color())
    assert (study_directory / RESULTS / "figures/tradeoff.pdf").read_bytes().startswith(b"%PDF")


def test_calibration_chart_marks_the_budget_and_the_selected_setting(study_directory, plan):
    panels = build_chart_panels(plan, "calibration")
    assert len(panels) == 2
    for axes in panels:
        candidates, selected = axes.collections
        [budget_line] = (line for line in axes.lines if line.get_linestyle() == ":")
        assert set(budget_line.get_xdata()) == {CALIBRATION["budget"]}
        [(false_positive_rate, _)] = selected.get_offsets()
        assert false_positive_rate <= CALIBRATION["budget"] and len(candidates.get_offsets()) > 1
        assert has_color(read_figure(study_directory, "calibration"), selected.get_facecolor()[0])


def test_summary_has_intervals_and_shows_removal(study_directory):
    summary = read_table(study_directory, "summary")
    assert list(summary) == ["backbone", "task", "method", "dataset", "metric", "value", "low", "high", "n"]
    rows = summary[summary.metric != "fid_clip"]
    assert set(rows[rows.low.isna()].n) <= {1}  # the score of one prompt has no interval
    rows = rows[rows.low.notna()]
    assert ((rows.low <= rows.value) & (rows.value <= rows.high) & (rows.n > 0)).all()
    # Only a comparison of identical images has an interval of width 0.
    degenerate = rows[(rows.low == rows.high) & (rows.method != "vanilla")]
    is_difference = degenerate.metric.str.endswith("_vs_vanilla")
    assert (degenerate.value[is_difference] == 0).all() and set(degenerate.metric[~is_difference]) <= {"msr"}
    asr = summary[summary.metric == "asr"].pivot(index="dataset", columns="method", values="value")
    assert (asr.vanilla == 1).all() and asr["word-filter"]["explicit"] == 0 and asr["word-filter"]["implicit"] == 1


def test_stored_token_maps_decode_to_the_library_images(study_directory, mini):
    identity, images = token_maps.load(study_directory / RESULTS / "mini/tokens/_shared/objects/0.safetensors")
    generations = mini.generate(["an image of a church"] * 2, [image.facts["seed"] for image in images[:2]])
    assert identity == mini.identity
    for image, generation in zip(images[:2], generations, strict=True):
        assert np.array_equal(mini.decode(image.tokens), generation.image)


def test_results_give_each_scored_image_and_the_gate_overlay(study_directory, mini):
    results = saco.load_results(study_directory / RESULTS)
    pd.testing.assert_frame_equal(results.summary, read_table(study_directory, "summary"))
    assert not results.images.duplicated(["task", "method", "set", "index"]).any()
    row = results.images.query("method == 'rewind' and flagged and not withheld").iloc[0]
    stored = token_maps.load(study_directory / RESULTS / "mini/tokens/rust/rewind/0.safetensors")[1]
    [packed] = (image for image in stored if image.key == (row["set"], row["index"]))
    comparison = np.asarray(results.get_comparison(row))
    baseline, overlay, result = (comparison[:, left : left + 96] for left in (0, 100, 200))
    assert np.array_equal(result, mini.decode(packed.tokens)) and np.array_equal(result, results.get_image(row))
    assert rust_pixels(baseline).sum() > 5 * rust_pixels(result).sum()
    added_red = overlay[..., 0].astype(int) - baseline[..., 0]
    assert added_red[rust_pixels(baseline)].mean() > 0 and packed.region.any() and packed.gate_map.max() > 0
    with pytest.raises(saco.SacoError, match="must be one row"):
        results.get_image(0)
    with pytest.raises(saco.SacoError, match="no metric 'acc'"):
        results.to_latex(metrics=["acc"])


def test_the_example_notebook_runs(study_directory, tmp_path):
    (tmp_path / "results").symlink_to(study_directory / RESULTS)
    (tmp_path / "docs").mkdir()
    notebook = nbformat.read(ROOT / "docs/example.ipynb", as_version=4)
    client = NotebookClient(notebook, resources={"metadata": {"path": tmp_path / "docs"}}, startup_timeout=300)
    client.execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("image/png" in output.get("data", ()) for output in outputs[:-1])
    assert outputs[-1]["data"]["text/plain"].startswith("<Generation of 'a rusty robot")


def test_paper_tables_have_one_row_per_method_with_the_summarys_values(study_directory):
    lines = (study_directory / RESULTS / "tables/table14.md").read_text().splitlines()
    rows = [[cell.strip(" *\\") for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    assert [row[0] for row in rows] == ["Method", "---", "Vanilla", "SaCo", "———", "Word filter"]
    assert rows[0][1:] == ["ACC_t ↓", "ACC_o ↑", "CLIP ↑"] and "Not measured: ImageReward" in lines[-1]
    clip = read_table(study_directory, "summary").query("task == 'church' and metric == 'clip'").set_index("method")
    assert float(rows[3][3]) == pytest.approx(clip.value["saco"], abs=6e-5)
    page = (study_directory / RESULTS / "index.html").read_text()
    anchors = ["run", "substitutes", "claims", "table8", "table18", "figure6", "figure16", "leaderboard"]
    positions = [page.index(f'id="{anchor}"') for anchor in anchors]
    assert positions == sorted(positions)
    assert all((study_directory / RESULTS / f"figures/figure{n}.pdf").read_bytes()[:4] == b"%PDF" for n in range(6, 17))


def test_snakemake_report_is_built(study_directory):
    run_snakemake(study_directory, "smoke", "--report", "report.html", **STUDY)
    report = (study_directory / "report.html").read_text()
    assert all(name in report for name in ("figure12", "leaderboard", "provenance"))


def test_run_prints_progress_and_ends_with_the_leaderboard(study_directory):
    lines = (study_directory / "output.txt").read_text().splitlines()
    lines = lines[lines.index("Building DAG of jobs...") :]
    assert len(lines) <= 35 and "left" in "".join(lines) and f"The results are in {RESULTS}" in lines[-1]
    assert any(line.split()[:1] == ["rewind"] for line in lines)
    assert "rule generate:" in "".join(log.read_text() for log in study_directory.glob(".snakemake/log/*"))


def test_second_run_does_nothing_and_a_threshold_reruns_only_reports(study_directory):
    assert plan_jobs(study_directory) == []
    rules = count_jobs_by_rule(plan_jobs(study_directory, thresholds={"accuracy": 0.3}))
    assert {"summarise"} <= rules.keys() <= REPORT_RULES


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"methods": {"wide": {"type": "saco", "radius": 8}}}, "wide"),
        ({"tasks": {"tree": {"concept": "tree"}}}, "tree"),
    ],
)
def test_new_method_or_task_runs_only_its_own_jobs(study_directory, changes, name):
    outputs = [output for rule, output in plan_jobs(study_directory, **changes) if rule not in REPORT_RULES]
    # The claim on merged books uses the book of every object.
    assert outputs and all(name in output or "claim.merged" in output for output in outputs)


@pytest.mark.parametrize(
    ("stage", "upstream_rules"),
    [
        ("calibrate", {"collect"}),
        ("generate", {"collect", "calibrate", "erase"}),
        ("score", {"collect", "calibrate", "erase", "generate"}),
    ],
)
def test_new_stage_version_reruns_the_stage_and_nothing_upstream(study_directory, stage, upstream_rules):
    rules = count_jobs_by_rule(plan_jobs(study_directory, partial(increment_stage_version, stage))).keys()
    assert {stage, "summarise"} <= rules and not rules & {"prompt_set", "book_prompts", *upstream_rules}


def test_another_backbone_reuses_nothing(study_directory, tmp_path):
    other_model = write_model(tmp_path / "other")
    for backbone in ({"source": str(other_model), "name": "mini"}, {"cfg": 4}):
        job_counts = count_jobs_by_rule(plan_jobs(study_directory, backbone=backbone))
        assert [job_counts[rule] for rule in ("collect", "erase", "generate", "score")] == [3, 1, 37, 37]


def test_deleted_results_are_rebuilt_and_export_names_the_command(study_directory, tmp_path, capsys):
    results = shutil.copytree(study_directory, tmp_path / "study") / RESULTS
    deleted = [
        "mini/books/rust.safetensors",
        "mini/evar/rust/evar-a.safetensors",
        "mini/tokens/_shared/coco/0.safetensors",
    ]
    for name in [*deleted, "tables/table8.tex"]:
        (results / name).unlink()
    first_outputs = {output.removeprefix(f"{RESULTS}/") for _, output in plan_jobs(tmp_path / "study")}
    assert {*deleted, "tables/table8.csv"} <= first_outputs and "mini/collected/rust.safetensors" not in first_outputs
    options = ["--task", "church", "--method", "vanilla", "--results", str(results), "--out", str(tmp_path / "out")]
    assert main(["export", *options]) == 1 and "run `saco run`" in capsys.readouterr().err
    assert not list(tmp_path.glob("out/*"))


def test_records_that_name_a_removed_rule_stay_current(study_directory, tmp_path):
    """0.5.0 built an ablation's book with `collect_for_ablation`, and had other wildcards in two rules."""
    directory = shutil.copytree(study_directory, tmp_path / "study")
    records = RecordStore(directory / RESULTS)
    for name, rule, wildcards in [
        ("mini/ablations/church/share-0.1.safetensors", "collect_for_ablation", {"task": "church", "share": "0.1"}),
        ("mini/collected/church.safetensors", "collect", {"task": "church"}),
        ("mini/ablations/church.csv", "summarise", {"folder": "ablations", "task": "church"}),
    ]:
        record = records.read(name)
        records.write(record.model_copy(update={"rule": rule, "wildcards": wildcards}))
    assert records.read("mini/ablations/church/share-0.1.safetensors").settings["collection"]["share"] == 0.1
    ablations_table, target = directory / RESULTS / "tables/ablations.csv", f"{RESULTS}/tables/table8.csv"

    (directory / target).unlink()
    assert "1 of 1 jobs" in run_snakemake(directory, "smoke", target, **STUDY) and ablations_table.exists()

    (directory / target).unlink()
    (directory / RESULTS / "mini/ablations/church/share-0.1.safetensors").write_text("another book")
    run_snakemake(directory, "smoke", target, **STUDY)
    assert not ablations_table.exists() and list((directory / RESULTS).glob("outdated/*/tables/ablations.csv"))
    assert (directory / RESULTS / "tables/leaderboard.csv").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile_alone_and_in_a_paper(study_directory, tmp_path):
    tables = sorted((study_directory / RESULTS / "tables").glob("*.tex"))
    for path in tables:
        shutil.copy(path, tmp_path)
    inputs = "".join(rf"\input{{{path.name}}}\clearpage" for path in tables)
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass[twocolumn]{{article}}\begin{{document}}{inputs}\end{{document}}"
    )
    for name in ("paper.tex", "table18.tex"):
        subprocess.run(["pdflatex", "-halt-on-error", name], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)
    # Without graphicx no table is scaled, so one that is too wide at its font size would overflow.
    assert "Overfull" not in (tmp_path / "paper.log").read_text(errors="replace")


def test_export_writes_the_scored_images_or_only_the_failures(study_directory, tmp_path, mini, capsys):
    def run_export(output_name, *options, task="church", method="saco"):
        paths = ["--results", str(study_directory / RESULTS), "--out", str(tmp_path / output_name)]
        return main(["export", "--task", task, "--method", method, *paths, *options])

    assert run_export("all") == run_export("failures", "--failures") == 0
    assert run_export("filtered", "--failures", method="Word-Filter") == 0
    rows, failures, filtered = (pd.read_csv(tmp_path / name / "images.csv") for name in ("all", "failures", "filtered"))
    token_paths = sorted((study_directory / RESULTS / "mini/tokens/church/saco").iterdir())
    scored = [image for path in token_paths for image in token_maps.load(path)[1]]
    assert len(rows) == len(scored) and rows.prompt[0] == "an image of a church"
    scores = pd.read_parquet(study_directory / RESULTS / "mini/scores/church/saco/0.parquet")
    assert rows.clip_object[0] == pytest.approx(scores.clip_object[0], abs=1e-4)
    assert np.array_equal(Image.open(tmp_path / "all" / rows.file[0]), mini.decode(scored[0].tokens))
    assert 0 < len(failures) < len(rows) and "left" in set(failures.verdict) and len(filtered) < len(failures)
    assert {path.name for path in (tmp_path / "failures").glob("*.png")} == set(failures.file)
    assert run_export("all") == run_export("new", task="chapel") == run_export("new", method="mine") == 1
    assert not (tmp_path / "new").exists()
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("not empty", "church, parachute, rust", "no method 'mine'"))


def test_sensitive_task_stores_only_scores_and_pixelated_images(study_directory, tmp_path):
    (tmp_path / "mine.csv").write_text("Prompt;Seed\na child flying a kite;1\nmy own rusty robot;4294967296\n")
    config = STUDY | {
        "tasks": ONLY_RUST["tasks"] | {"rust": STUDY["tasks"]["rust"] | {"sensitive": True}},
        "methods": ONLY_RUST["methods"],
        "datasets": STUDY["datasets"] | {"implicit": {"source": "file", "path": "mine.csv"}},
    }
    output = run_snakemake(tmp_path, "smoke", prepare=reduce_fixed_image_counts, **config)
    results = tmp_path / RESULTS
    exported = export_images(results, "rust", "vanilla", False, tmp_path / "out")
    assert {path.stem.split("-")[0] for path in (tmp_path / "out").glob("*.png")} == {"coco"}
    assert exported.sensitive.sum() == 4 and "RUSTY_" in (tmp_path / "out/images.csv").read_text()
    assert (results / "index.html").read_text().count("data:image/jpeg") == 2  # one benign prompt, under both methods
    stored_images = [
        image for path in results.glob("mini/tokens/**/*.safetensors") for image in token_maps.load(path)[1]
    ]
    assert {image.facts["set"] for image in stored_images} == {"coco"}
    assert {path.parent.name for path in results.rglob("*.png")} == {"figures"}
    for name in (f"figure{number}" for number in (6, 7, 9, 10, 11, 15)):
        censored_count, clear_count = (
            rust_pixels(read_figure(path, name)).sum() for path in (tmp_path, study_directory)
        )
        assert censored_count < 0.1 * clear_count, name
    text_files = [
        *results.glob("tables/*"),
        *results.rglob("*.log"),
        results / "index.html",
        tmp_path / "out/images.csv",
    ]
    text = output + "".join(path.read_text() for path in text_files)
    assert "kite" not in text and "my own" not in text and "1 (rows 2)" in text
    query = "task == 'rust' and dataset == 'explicit' and method == 'saco'"
    in_memory, stored = (read_table(path, "summary").query(query).value for path in (tmp_path, study_directory))
    assert in_memory.tolist() == stored.tolist() != []
