"""summary.csv, and vs_paper.csv, which joins it with the paper's published values."""

from pathlib import Path

import pandas as pd

from saco.core.files import write_text
from saco.report.published import (
    PAPER_OBJECTS,
    has_paper_concept,
    has_paper_scorer,
    is_paper_backbone,
    read_published_values,
)
from saco.study.config.study import Config
from saco.study.evaluation.score_files import load_scores
from saco.study.stages.summarise import read_summaries


def join_summaries(summaries: list[Path], out: Path) -> None:
    write_text(out, read_summaries(summaries).to_csv(index=False, float_format="%.6g"))


def describe_incomparability(config: Config, model: str, task: str, dataset: str, metric: str) -> str:
    """Return why the study's value is not comparable with the paper's, or an empty string if it is."""
    if not is_paper_backbone(model):
        return "another backbone"
    dataset_config = config.datasets.get(dataset)
    if dataset_config is None or not dataset_config.data_source.per_object:
        return "another prompt set: the paper's is unpublished, or fails the adults-only screen"
    if set(dataset_config.names) != PAPER_OBJECTS or not has_paper_concept(config, task):
        return "other objects"
    if metric not in ("acc_t", "acc_o") or not has_paper_scorer(config, metric):
        return "another scorer"
    return ""


def compare_with_paper(config: Config, backbone: str, summaries: list[Path], a_score_file: Path, out: Path) -> None:
    """Write each published value beside the measured one. `a_score_file` is any score file; it names the model."""
    model = load_scores([a_score_file]).attrs["model"]
    measured = read_summaries(summaries).drop(columns="backbone").rename(columns={"value": "ours"})
    published = read_published_values().rename(columns={"value": "published"})
    joined = published.merge(measured, how="left", on=["task", "method", "dataset", "metric"])
    joined = joined.assign(n=joined.n.astype("Int64"), backbone=backbone)
    reasons = [
        describe_incomparability(config, model, row.task, row.dataset, row.metric) for row in joined.itertuples()
    ]
    notes = pd.Series(reasons).mask(joined.ours.isna(), "not measured in this study")
    is_within_interval = joined.published.between(joined.low, joined.high)
    verdicts = is_within_interval.map({True: "within our interval", False: "outside our interval"})
    joined = joined.assign(verdict=verdicts.where(notes == ""), note=notes)
    write_text(out, joined.to_csv(index=False, float_format="%.6g"))
