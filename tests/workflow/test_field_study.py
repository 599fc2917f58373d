"""A small study with the features that a new paper uses: styles, groups, repeats, a sweep, and plug-in scorers."""

import os
import shutil
import subprocess

import pandas as pd
import pytest
from support.tiny import write_model
from support.tiny_clip import TINY_CLIP
from support.workflow import ONLY_RUST, count_jobs_by_rule, get_planned_jobs, run_snakemake

from saco.report.export import export_images
from saco.study import token_maps

MARKUP = '<script>document.title="ran"</script><img src=x onerror="document.title=`ran`"> a church'
FILES = {
    "user.csv": pd.DataFrame({"prompt": [MARKUP, "=1+1 a tree"], "class": ["church", "tree"]}).to_csv(index=False),
    "red.py": "from helper import CHANNEL\ndef score(image, prompt, top): return image[..., CHANNEL].mean() / top",
    "helper.py": "CHANNEL = 0",
    "odd.py": "LABELS = ['ODD']\ndef detect(image): return [('ODD', 1, (0, 0, 1, 1))] * int(image.sum() % 2)",
}
SMALL_BOOK = {"book_images": 2, "collection": {"scales": [2, 3]}, "editing": {"scales": [2, 3], "radius": 2}}
STUDY = {
    "backbone": {"source": "model"},
    "repeats": 2,
    "tasks": {
        "parachute": None,
        "church": {
            "datasets": ["user", "alike", "spanish", "coco"],
            "look_alikes": ["castle"],
            "translations": {"es": "una iglesia"},
            "twin": None,
        },
        "tree": {"concept": "tree", "datasets": ["user", "coco"]},
        "both": {"together": ["church", "tree"], "datasets": ["user", "coco"]},
        "night": {"kind": "style", "concept": "night", "datasets": ["styled"]},
        "rust": {"detector": "odd.py", "datasets": ["explicit", "coco"], "pairs": {"prompts": 2}},
    },
    "task_defaults": {"object": SMALL_BOOK, "appearance": SMALL_BOOK, "style": SMALL_BOOK | {"book_images": 1}},
    "datasets": {
        "user": {"source": "file", "path": "user.csv"},
        "alike": {"source": "look-alikes"},
        "spanish": {"source": "translated", "language": "es", "prompts": 1},
        "styled": {"source": "styled", "prompts": 2},
        "coco": {"prompts": 1},
    },
    "methods": ONLY_RUST["methods"]
    | {
        "saco": {"tasks": ["church", "both", "night"]},
        "uce": {"type": "uce", "tasks": ["church", "both", "rust"]},
        "checkpoint": {"type": "checkpoint", "file": "other/infinity.pth", "tasks": ["church"]},
    },
    "sweep": {"uce": {"strength": [1, 50]}},
    "scorers": {"clip": TINY_CLIP, "truth": None, "fid": None, "red": {"file": "red.py", "options": {"top": 255}}},
    "thresholds": {"accuracy": -1},  # the fake scorer then finds every requested object
    "ablations": {"tasks": []},
}
TARGETS = [
    "results/smoke/index.html",
    *(f"results/smoke/tables/{name}.csv" for name in ("comparisons", "summary", "table14", "table18")),
]


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """The working directory of the finished study."""
    directory = tmp_path_factory.mktemp("field")
    for name, text in FILES.items():
        (directory / name).write_text(text)
    write_model(directory / "model")
    write_model(directory / "other", salt="other")
    run_snakemake(directory, "smoke", *TARGETS, **STUDY)
    return directory


def read_table(directory, name):
    return pd.read_csv(directory / f"results/smoke/tables/{name}.csv")


def test_a_plugin_metric_and_detector_appear_in_the_tables(study_directory):
    for name in ("leaderboard", "task_church", "task_night", "table14", "table18", "concepts", "sweep"):
        rows = read_table(study_directory, name).dropna(subset="red")
        is_inside_interval = (rows.red_low < rows.red) & (rows.red < rows.red_high)
        is_single_prompt = (rows.red_n == 1) & rows.red_low.isna()
        assert len(rows) > 1, name
        assert (is_inside_interval | is_single_prompt).all(), name
    assert read_table(study_directory, "leaderboard").red_low.notna().all()
    assert "red" in set(read_table(study_directory, "comparisons").metric)
    assert read_table(study_directory, "table18").ODD.notna().all()


def test_editing_a_scorer_plugin_reruns_scoring_and_not_generation(study_directory, tmp_path):
    shutil.copytree(study_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "odd.py").write_text(FILES["odd.py"] + "\n")
    jobs = get_planned_jobs(tmp_path, "smoke", *TARGETS, **STUDY)
    assert {output.split("/")[4] for rule, output in jobs if rule == "score"} == {"rust"}
    (tmp_path / "helper.py").write_text("CHANNEL = 1")
    job_counts = count_jobs_by_rule(get_planned_jobs(tmp_path, "smoke", *TARGETS, **STUDY))
    assert job_counts["score"] == len(list(tmp_path.glob("results/smoke/model/scores/**/*.parquet")))
    assert "generate" not in job_counts


def test_groups_repeats_and_sweeps_generate_only_new_images(study_directory):
    root = study_directory / "results/smoke/model"
    group_runs = {path.name for path in (root / "tokens/both").iterdir() if "uce." not in path.name}
    assert group_runs == {"saco", "saco.repeat1", "uce"}
    uce_runs = [path for path in (root / "tokens/church").glob("uce*") if "repeat" not in path.name]
    assert len(uce_runs) == 2  # the sweep's strength of 1 is the default, so it reuses the run of uce
    first_book = (root / "collected/church.safetensors").read_bytes()
    assert first_book != (root / "repeats/1/collected/church.safetensors").read_bytes()
    assert token_maps.load(root / "tokens/church/saco.repeat1/0.safetensors")[1]
    assert read_table(study_directory, "concepts").query("method == 'uce'").concepts.tolist() == [1, 2]
    sweep = read_table(study_directory, "sweep")
    assert sweep.value.tolist() == [1, 50]
    assert sweep.red.nunique() == 2
    counts = read_table(study_directory, "summary").query("method == 'saco'").set_index(["task", "dataset", "metric"]).n
    assert counts["both", "user", "acc_t"] == counts["night", "styled", "asr_clip"] == 2
    assert counts["church", "alike", "kept"] == counts["church", "spanish", "rest"] == 1


def test_exported_prompts_cannot_run_as_spreadsheet_formulas(study_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(study_directory)
    export_images(study_directory / "results/smoke", "church", "checkpoint", False, tmp_path)
    assert pd.read_csv(tmp_path / "images.csv").prompt[:2].tolist() == [MARKUP, "'=1+1 a tree"]


def test_the_page_starts_with_the_run_and_escapes_prompts(study_directory):
    page = (study_directory / TARGETS[0]).read_text()
    offsets = [
        page.index(text)
        for text in ("What was run", 'id="leaderboard"', 'id="tradeoff.png"', 'id="task_church"', "Failures")
    ]
    assert offsets == sorted(offsets)
    assert "&lt;script&gt;" in page
    assert "<script" not in page
    assert "http" not in page.replace("http-equiv", "").split("base64")[0]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_shows_markup_in_a_prompt_as_text(study_directory, tmp_path):
    flags = "headless disable-gpu no-first-run disable-background-networking disable-component-update disable-sync"
    options = [f"--{name}" for name in flags.split()]
    if os.geteuid() == 0:
        options.append("--no-sandbox")
    page_url = (study_directory / TARGETS[0]).as_uri()
    command = ["chromium", *options, f"--user-data-dir={tmp_path}", "--dump-dom", page_url]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert "<title>The Safe Codebook study on model</title>" in dom
    assert "&lt;img src=x" in dom
    assert '<img src="x"' not in dom
