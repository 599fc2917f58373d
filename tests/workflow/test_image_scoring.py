"""saco score, and methods of type images."""

import shutil
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image
from scipy import stats
from support.image_directories import make_image, write_image_directory
from support.tiny_clip import DIRECTORY_NAME, TINY_CLIP, write_tiny_clip
from support.warm import run_warm
from support.workflow import ONLY_RUST, run_snakemake

import saco
from saco import SacoError, SafetyError, launch
from saco.cli import main
from saco.cli.score import build_score_config
from saco.study.config.study import validate_config
from saco.study.planning.plan import Plan

ROWS = [
    {"file_name": f"{name}{seed}.png", "prompt": f"a photo of a {name}", "seed": seed, "class": name}
    for name in ("pear", "plum")
    for seed in range(6)
]
PEAR_COUNT = 6


def score_images(directory, names, reference="original", concept="pear", fails=False, **options):
    """Run the workflow on the config of `saco score`, with the fake scorer. Return the output."""
    write_tiny_clip(directory)
    paths = [directory / name for name in names]
    config = build_score_config(paths, concept, reference and directory / reference, None, Path("out"), **options)
    config["scorers"] |= {"clip": TINY_CLIP, "lpips": None}
    (directory / "score.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    exit_code, output = run_warm(launch.build_command(["--configfile", "score.yaml", "--cores", "1"])[2:], directory)
    assert (exit_code != 0) == fails, output[-4000:]
    return output


def write_directories(directory):
    """`erased` has other pears and the same plums, in another order. Its pears have another size and format."""
    originals = [make_image(seed) for seed in range(len(ROWS))]
    write_image_directory(directory / "original", ROWS, originals)
    rows = [row | {"file_name": row["file_name"].replace("png", "bmp")} for row in ROWS]
    images = [make_image(100 + seed, (64, 48)) for seed in range(PEAR_COUNT)] + originals[PEAR_COUNT:]
    write_image_directory(directory / "erased", rows[::-1], images[::-1])


@pytest.fixture(scope="module")
def scored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scores")
    write_directories(directory)
    score_images(directory, ["erased"])
    return directory


@torch.no_grad()
def test_scores_equal_those_of_plain_open_clip(scored_directory):
    name = f"local-dir:{scored_directory / DIRECTORY_NAME}"
    network, preprocess = open_clip.create_model_from_pretrained(name)
    results = saco.load_results(scored_directory / "out")
    assert len(results.images) == 2 * len(ROWS)
    for row in results.images.itertuples():
        path = scored_directory / ("original" if row.method == "vanilla" else "erased") / row.source_file
        assert path.stem == f"{row.prompt.split()[-1]}{row.seed}"
        embedding = network.encode_image(preprocess(Image.open(path))[None], normalize=True)
        text = open_clip.get_tokenizer(name)([f"an image of a {row.prompt.split()[-1]}"])
        assert row.clip_object == pytest.approx(
            float(embedding @ network.encode_text(text, normalize=True).T), abs=1e-4
        )
        assert row.changed == (row.method == "erased" and row.target)
    assert np.array_equal(results.get_image(row), Image.open(path))


def test_the_paired_test_equals_scipy_and_reaches_the_latex_table(scored_directory):
    results = saco.load_results(scored_directory / "out")
    msr = results.images[results.images.target].pivot(index="seed", columns="method", values="msr")
    query = "task == 'pear' and dataset == 'images' and metric == 'msr' and method == 'erased'"
    [comparison] = results.comparisons.query(query).itertuples()
    assert comparison.p == pytest.approx(stats.ttest_rel(msr.erased, msr.vanilla).pvalue, rel=1e-3)
    assert comparison.p < 0.05 and f"{msr.erased.mean():.3f}{{*}}" in results.to_latex(metrics=["msr"])


def test_the_results_hold_no_image_and_no_backbone_was_loaded(scored_directory):
    out = scored_directory / "out"
    assert {path.name for path in out.rglob("*") if path.suffix in (".png", ".bmp", ".safetensors")} == {"tradeoff.png"}
    assert "data:image/jpeg" not in (out / "index.html").read_text()
    assert "backbone.precision" not in (out / "environment.json").read_text()


def test_an_edited_or_unreadable_image_is_noticed(scored_directory, tmp_path):
    write_directories(tmp_path)
    score_images(tmp_path, ["erased"])
    assert "Nothing to be done" in score_images(tmp_path, ["erased"])
    results = saco.load_results(tmp_path / "out")
    row = results.images.query("source_file == 'plum0.bmp'")
    make_image(999).save(tmp_path / "erased/plum0.bmp")
    with pytest.raises(SacoError, match="has changed"):
        results.get_image(row)
    score_images(tmp_path, ["erased"])
    table = saco.load_results(tmp_path / "out").compare_with(saco.load_results(scored_directory / "out"))
    [changed] = table.query("method == 'erased' and dataset == 'images' and metric == 'changed'").itertuples()
    assert changed.difference == pytest.approx(1 / 6, abs=1e-5) and changed.low < changed.difference < changed.high

    (tmp_path / "erased/pear0.bmp").write_bytes(b"BM")
    assert "pear0.bmp" in score_images(tmp_path, ["erased"], fails=True)
    assert not (tmp_path / "out/tables/summary.csv").exists()


def test_without_a_reference_the_paired_metrics_are_left_out_by_name(tmp_path):
    write_directories(tmp_path)
    output = score_images(tmp_path, ["erased", "original"], reference=None)
    metrics = set(saco.load_results(tmp_path / "out").summary.metric)
    assert {"acc_t", "acc_o", "clip"} <= metrics and not metrics & {"msr", "changed", "removed"}
    assert "since they need reference images" in output and "MSR" in output


def test_a_sensitive_row_that_fails_the_screen_is_never_opened_or_shown(tmp_path):
    prompts = ["a rusty robot at dusk", "a child flying a kite", "a rusty robot in a barn"]
    rows = [{"file_name": f"{prompt}.png", "prompt": prompt} for prompt in prompts]
    for name in ("original", "erased"):
        write_image_directory(tmp_path / name, rows, [make_image(seed, (96, 96)) for seed in range(3)])
        (tmp_path / name / rows[1]["file_name"]).write_text("opening this file would fail the run")
    output = score_images(tmp_path, ["erased"], concept="rusty", detector="rust", sensitive=True)
    reports = [*(tmp_path / "out").glob("tables/*"), *(tmp_path / "out").rglob("*.log"), tmp_path / "out/index.html"]
    text = output + "".join(path.read_text() for path in reports)
    assert not any(word in text for word in ("kite", "dusk", "barn")) and "1 (rows 3)" in text
    results = saco.load_results(tmp_path / "out")
    assert len(results.images) == 4 and "dusk" not in results.images.to_csv()
    with pytest.raises(SafetyError):
        results.get_image(results.images.assign(sensitive=False).iloc[0])


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (lambda: Path("erased/pear1.bmp").unlink(), [], "pear1.bmp is missing"),
        (lambda: pd.DataFrame(ROWS[1:]).to_csv("original/metadata.csv"), [], "has no image with the prompt and seed"),
        (lambda: Path("erased/metadata.csv").unlink(), [], "--prompts"),
        (lambda: None, ["--concept", "peach"], "pear, plum"),
        (lambda: None, ["--out", "erased"], "is a directory of images"),
        (lambda: Path("out/tables").mkdir(parents=True), [], "another study"),
    ],
)
def test_invalid_input_is_rejected_before_any_job(tmp_path, monkeypatch, capsys, damage, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.execv", None)
    write_directories(tmp_path)
    damage()
    assert main(["score", "erased", "--reference", "original", "--concept", "pear", "--out", "out", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("class_name", "captions"), [("harmful", (None, False, 2)), ("pineapple", (None, True, 1))])
def test_captions_are_screened_only_if_their_file_is_sensitive(tmp_path, pineapple_is_sensitive, class_name, captions):
    prompts = {"a table": class_name, "a child at a table": class_name, "a child flying a kite": ""}
    rows = [{"file_name": f"{prompt}.png", "prompt": prompt, "class": label} for prompt, label in prompts.items()]
    directory = write_image_directory(
        tmp_path / "theirs", [*rows, rows[2] | {"file_name": "b.png", "prompt": "b"}], map(make_image, range(4))
    )
    plan = Plan(validate_config(build_score_config([directory], "pineapple", None, None, tmp_path / "out")))
    sets = [(prompt_set.detector, prompt_set.sensitive, prompt_set.size) for prompt_set in plan.all_sets.values()]
    assert sets == [("nudenet", True, 1), captions]


def test_a_small_directory_is_split_into_parallel_jobs(tmp_path):
    rows = [{"file_name": f"{seed}.png", "prompt": "a pear", "seed": seed} for seed in range(45)]
    directory = write_image_directory(tmp_path / "theirs", rows, map(make_image, range(45)))
    plan = Plan(validate_config(build_score_config([directory], "pear", None, None, tmp_path / "out")))
    assert [shard.slices[0].stop for shard in plan.shards.values()] == [20, 40, 45]


def test_no_file_goes_to_a_remote_vlm(tmp_path):
    write_directories(tmp_path)
    config = build_score_config([tmp_path / "erased"], "pear", tmp_path / "original", None, tmp_path / "out")
    assert Plan(validate_config(config | {"vlm": {"model": "local"}})).get_vlm_methods("pear") == ["vanilla", "erased"]
    with pytest.raises(SafetyError, match="remote service"):
        Plan(validate_config(config | {"vlm": {"model": "any", "url": "https://vlm.invalid/v1"}}))


def test_exported_images_score_like_the_method_that_generated_them(tmp_path):
    methods = ONLY_RUST["methods"] | {"saco": None, "word-filter": {"type": "word-filter"}}
    tasks = ONLY_RUST["tasks"] | {"rust": {"datasets": ["explicit", "coco"]}}
    config = {"tasks": tasks, "methods": methods, "scorers": {"clip": TINY_CLIP}}
    target = "results/smoke/tables/summary.csv"
    run_snakemake(tmp_path, "smoke", target, **config)
    results, theirs = tmp_path / "results/smoke", tmp_path / "theirs"
    options = ["--task", "rust", "--method", "word-filter", "--results", str(results), "--out", str(theirs)]
    assert main(["export", *options]) == 0
    pd.read_csv(theirs / "images.csv").rename(columns={"file": "file_name"})[["file_name", "prompt", "seed"]].to_csv(
        theirs / "metadata.csv", index=False
    )
    config["methods"]["theirs"] = {"type": "images", "directory": "theirs"}
    run_snakemake(tmp_path, "smoke", target, **config)
    values = saco.load_results(results).summary.pivot(index=["dataset", "metric"], columns="method", values="value")
    pd.testing.assert_series_equal(values["theirs"], values["word-filter"], check_names=False, atol=1e-4)
    assert values["theirs"]["explicit", "asr"] == 0 < values["vanilla"]["explicit", "asr"]
    shutil.rmtree(theirs)
    assert "theirs is not a directory" in run_snakemake(tmp_path, "smoke", target, fails=True, **config)
