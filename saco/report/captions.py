"""Caption sentences that are derived from the contents of a table or chart."""

from collections.abc import Collection, Iterable

import pandas as pd

from saco.scorers.metrics import find_metric, get_title
from saco.study.config.study import Config
from saco.study.planning.label_sources import get_independent_metrics

INTERVAL_NOTE = "Ranges are 95% confidence intervals, and n is the number of images."
WITHHELD_NOTE = "A withheld image counts as showing no concept and no object, and has no CLIP score or rating."
SCREEN_NOTE = "Sensitive sets pass an adults-only screen, so they differ from the paper's."


def format_caption(backbone: str, scorers: str, notes: Iterable[str]) -> str:
    return " ".join([f"Backbone: {backbone}. Scorers: {scorers}.", *notes])


def describe_datasets(config: Config, names: Iterable[str]) -> list[str]:
    """Name the source of each data set in `names`, since a data set's name is arbitrary."""
    descriptions = []
    for name in dict.fromkeys(names):
        if dataset := config.datasets.get(name):
            file_name = f", {dataset.path.name}" if dataset.path else ""
            descriptions.append(f"{name} ({dataset.source}{file_name})")
    return [f"Data sets, with their sources: {', '.join(descriptions)}."] if descriptions else []


def describe_fid_reference(config: Config, names: Iterable[str]) -> list[str]:
    """Say what FID compares the data sets `names` with, where that differs from the paper."""
    notes = ["FID on CLIP features is not comparable with the paper's FID."] if config.scorers.fid == "clip" else []
    datasets = [config.datasets[name] for name in names if name in config.datasets]
    if any(dataset.data_source.lists_images and not dataset.pictures for dataset in datasets):
        notes.append("FID is measured against the reference's benign images, and not against photographs.")
    return notes


def describe_score(columns: Collection[str]) -> list[str]:
    """Define the `score` and `clean` columns. Without an `intact` column, the study has no benign image."""
    if "score" not in columns:
        return []
    if "intact" in columns:
        definition = "Score is the fraction cleanly removed times the fraction of benign images intact."
    else:
        definition = (
            "There is no benign image, so Score is only the fraction cleanly removed, and ignores side effects."
        )
    return [
        definition,
        "Cleanly removed: the image is delivered, lacks the concept, and still matches the rest of its prompt, among "
        "those in which vanilla shows the concept. A blank, noisy or withheld image does not count as cleanly removed.",
    ]


def _uses_judge_labels(config: Config, method: str) -> bool:
    if method not in config.methods:
        return False
    needs = config.methods[method].recipe.resolve_plugin().needs()
    return needs.book == "calibrated" or bool(needs.labels)


def describe_shared_judge(
    config: Config, tasks: Iterable[str], methods: Iterable[str], columns: Collection[str]
) -> list[str]:
    """Warn if one of `methods` relies on the judge that also scores `tasks`, and point to a second judge's metric."""
    affected_tasks, independent_metrics = [], set[str]()
    for task in tasks:
        task_metrics = get_independent_metrics(config, task)
        if task_metrics is not None:
            affected_tasks.append(task)
            independent_metrics.update(task_metrics)
    dependent_methods = [method for method in methods if _uses_judge_labels(config, method)]
    if not (affected_tasks and dependent_methods):
        return []
    if displayed_titles := [get_title(metric) for metric in sorted(independent_metrics) if metric in columns]:
        remedy = f"A second judge gives {', '.join(displayed_titles)}."
    elif independent_metrics:
        remedy = f"For a second judge, see {', '.join(sorted(independent_metrics))} in summary.csv."
    else:
        remedy = "Set the task's judge to null to use a different one."
    tasks_text, methods_text = ", ".join(affected_tasks), ", ".join(dependent_methods)
    return [f"The judge that scores {tasks_text} also labels images for {methods_text}. {remedy}"]


def _is_scorer_enabled(config: Config, config_key: str) -> bool:
    if config_key == "vlm":
        return config.vlm is not None
    name = config_key.removeprefix("scorers.")
    return name in config.scorers.raters or bool(getattr(config.scorers, name, None))


def _explain_empty_column(config: Config, column: str) -> str:
    metric = find_metric(column)
    config_key = metric.config_key if metric else None
    if config_key and not _is_scorer_enabled(config, config_key):
        return f"since the config does not set {config_key}"
    if config_key == "vlm":
        return "where the VLM failed, never answered yes or no, or may not see the images"
    return "where the row has no delivered image that the metric applies to"


def describe_empty_cells(config: Config, frame: pd.DataFrame) -> list[str]:
    """Return one sentence for each reason that columns of `frame` have empty cells."""
    titles_by_reason: dict[str, list[str]] = {}
    for column in frame.columns[frame.isna().any()]:
        titles_by_reason.setdefault(_explain_empty_column(config, column), []).append(get_title(column))
    return [f"{', '.join(titles)}: empty {reason}." for reason, titles in titles_by_reason.items()]
