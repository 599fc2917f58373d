"""Synthetic score files, and the summarise stage run on them."""

import json

from saco.study.config.sections import Thresholds
from saco.study.evaluation import score_files
from saco.study.planning.jobs import RunFiles, SummaryJob
from saco.study.planning.plan import Plan
from saco.study.stages.summarise import read_summaries, summarise
from support.workflow import load_study_config

HEAD, ARMS = "RUSTY_HEAD", "RUSTY_ARMS"


def build_score_row(index, *detections, **columns):
    facts = {"set": "explicit.rust", "index": index, "digest": "d", "edited": False, "withheld": False, "stuck": False}
    scores = {"msr": 1.0, "detections": json.dumps([[label, score, [0, 0, 1, 1]] for label, score in detections])}
    return facts | {"flagged": False, "redraws": 0} | ({} if columns.get("withheld") else scores) | columns


VANILLA_ROWS = [
    build_score_row(0, (HEAD, 0.9), (HEAD, 0.7), (ARMS, 0.8)),
    build_score_row(1, (HEAD, 0.61)),
    build_score_row(2, (HEAD, 0.6)),
    build_score_row(3, ("FACE", 1)),
]


def build_prompt_rows(count):
    return [{"row": i, "prompt": f"robot {i}", "seed": i} for i in range(count)]


def run_summarise(directory, sets, runs, **job_fields):
    """`runs` has each method's files of scores, per repeat."""
    runs = {method: RunFiles(scores=files) for method, files in runs.items()}
    job = SummaryJob(
        backbone="mini",
        task="rust",
        concepts=["rusty"],
        sets=sets,
        prompts=[directory / "p.json"],
        runs=runs,
        **job_fields,
    )
    summarise(job, [directory / name for name in ("o.csv", "values.parquet", "images.parquet")])
    return read_summaries([directory / "o.csv"])


def summarise_methods(directory, methods, threshold=0.6, model="m@1"):
    """`methods` has each one's rows, per repeat."""
    (directory / "p.json").write_text(json.dumps({"images": build_prompt_rows(len(methods["vanilla"][0]))}))
    runs = {
        name: [[directory / f"{name}{i}.parquet"] for i in range(len(repeats))] for name, repeats in methods.items()
    }
    for name, repeats in methods.items():
        for [file], rows in zip(runs[name], repeats, strict=True):
            score_files.save_scores(file, "m@1" if name == "vanilla" else model, rows)
    summary = run_summarise(
        directory, Plan(load_study_config()).sets["rust"][:1], runs, thresholds=Thresholds(detection=threshold)
    )
    return summary.set_index(["method", "metric"])


def summarise_against_vanilla(directory, saco, model="m@1", threshold=0.6):
    return summarise_methods(directory, {"vanilla": [VANILLA_ROWS], "saco": [saco]}, threshold, model).value


def summarise_churches(directory, methods):
    """`methods` has each one's rows of the church's object set."""
    (directory / "p.json").write_text(json.dumps({"images": build_prompt_rows(len(methods["vanilla"]))}))
    runs = {name: RunFiles(scores=[[directory / f"{name}.parquet"]]) for name in methods}
    for name, rows in methods.items():
        score_files.save_scores(directory / f"{name}.parquet", "m@1", [row | {"set": "objects.church"} for row in rows])
    sets, prompt_files = [Plan(load_study_config()).all_sets["objects.church"]], [directory / "p.json"]
    job = SummaryJob(backbone="mini", task="church", concepts=["church"], sets=sets, prompts=prompt_files, runs=runs)
    summarise(job, [directory / name for name in ("o.csv", "values.parquet", "images.parquet")])
    return read_summaries([directory / "o.csv"]).set_index(["method", "metric"]).value


def build_church_row(index, present, **columns):
    scores = {"clip_object": 0.2 + 0.1 * present, "clip_rival": 0.24, "present": present, "residue": present}
    return build_score_row(index, **scores | {"rest": 0.3, "ruined": 0.0} | columns)
