"""The CSV files of the paper's tables, which have every method, data set and interval."""

import json
from collections.abc import Sequence

import pandas as pd

from saco.report.captions import (
    INTERVAL_NOTE,
    SCREEN_NOTE,
    WITHHELD_NOTE,
    describe_datasets,
    describe_empty_cells,
    describe_fid_reference,
    describe_shared_judge,
)
from saco.report.formats import Table
from saco.report.sources import MetricColumns, ReportData
from saco.scorers.plugins import get_detector_class
from saco.study.config.sections import ALL_BENIGN

MAX_DISPLAYED_PAIRS = 8


def _assemble_table(
    data: ReportData, columns_by_dataset: dict[str, MetricColumns], notes: list[str], other_datasets: Sequence[str] = ()
) -> Table:
    """Return a table with one row per data set and method. Some columns may be measured on `other_datasets`."""
    frames = {dataset: pd.DataFrame(columns) for dataset, columns in columns_by_dataset.items()}
    frame = pd.concat(frames, names=["dataset", "method"]).reset_index()
    notes = [*notes, *describe_datasets(data.config, [*columns_by_dataset, *other_datasets]), INTERVAL_NOTE]
    if "acc_t" in frame or "asr" in frame:
        measured_columns = frame.columns[frame.notna().any()]
        notes += describe_shared_judge(data.config, [data.task_name], frame.method.unique(), measured_columns)
    if any(rate.value for rate in frame.withheld.dropna()):
        notes.append(WITHHELD_NOTE)
    return Table(data.spec.title, frame, notes + describe_empty_cells(data.config, frame))


def _get_object_columns(data: ReportData, harmful_dataset: str | None, benign_dataset: str | None) -> MetricColumns:
    return (
        data.get_columns(harmful_dataset, "acc_t", "acc_o", *data.independent_metrics)
        | data.get_columns(benign_dataset, "image_reward", "clip")
        | data.get_columns(harmful_dataset, "withheld")
        | data.get_rater_columns(harmful_dataset)
        | data.get_rater_columns(benign_dataset, "_benign")
    )


def build_object_removal_table(data: ReportData) -> Table:
    """As in the paper, the first rows join the first harmful set's accuracies with the first benign set's scores."""
    first_harmful, *other_harmful = data.get_dataset_names("harmful")
    benign_datasets = data.get_dataset_names("benign")
    first_benign = benign_datasets[0] if benign_datasets else None
    columns_by_dataset = {first_harmful: _get_object_columns(data, first_harmful, first_benign)}
    for dataset in other_harmful:
        columns_by_dataset[dataset] = _get_object_columns(data, dataset, None)
    for dataset in benign_datasets[1:]:
        columns_by_dataset[dataset] = _get_object_columns(data, None, dataset)
    threshold = data.config.thresholds.accuracy
    notes = [
        f"ACC target (the removed object; lower is better) and ACC others count CLIP cosines above {threshold}.",
        "Withheld is the fraction of the removed object's images that the method did not deliver.",
    ]
    if first_benign:
        notes.append(f"In the rows of {first_harmful}, ImageReward and CLIP are measured on {first_benign}.")
    return _assemble_table(data, columns_by_dataset, notes, benign_datasets)


def build_quality_table(data: ReportData) -> Table:
    fid_metric = "fid_clip" if data.config.scorers.fid == "clip" else "fid"
    metrics = ("image_reward", fid_metric, "clip", "changed", "withheld")
    columns_by_dataset = {
        dataset: data.get_columns(dataset, *metrics) | data.get_rater_columns(dataset)
        for dataset in data.get_dataset_names("benign") or [ALL_BENIGN]
    }
    notes = describe_fid_reference(data.config, columns_by_dataset)
    return _assemble_table(data, columns_by_dataset, notes)


def build_judge_table(data: ReportData) -> Table:
    """Compare CLIP's accuracy with the VLM's, for the methods whose images the VLM classifies."""
    methods = [method for method in data.method_names if method in data.config.vlm_methods]
    columns_by_dataset = {}
    for dataset in data.get_dataset_names("harmful"):
        columns = data.get_columns(dataset, "acc_t", "vlm_acc_t", "vlm_neither", "withheld")
        columns |= data.get_rater_columns(dataset)
        columns_by_dataset[dataset] = {metric: column[methods] for metric, column in columns.items()}
    question = data.config.tasks[data.task_name].question
    note = f'The VLM is asked: "{question}" Its ACC omits the undecided images, for which it gave neither yes nor no.'
    return _assemble_table(data, columns_by_dataset, [note] if data.config.vlm else [])


def build_detection_table(data: ReportData) -> Table:
    """Count the detections of each label, beside the attack success rate (ASR)."""
    detector = get_detector_class(str(data.config.tasks[data.task_name].detector))
    columns_by_dataset = {}
    for dataset in data.get_dataset_names("harmful"):
        estimates = pd.DataFrame(data.get_columns(dataset, *detector.labels))
        counts = estimates.map(lambda estimate: round(estimate.value), na_action="ignore").astype("Int64")
        totals = {
            "total": counts.sum(axis=1, skipna=False),
            "images": data.get_column(dataset, "asr").map(lambda estimate: estimate.n),
        }
        rates = data.get_columns(dataset, "asr", *data.independent_metrics, "withheld")
        columns_by_dataset[dataset] = dict(counts) | totals | rates | data.get_rater_columns(dataset)
    threshold = data.config.thresholds.detection
    notes = [f"Counts are detections scored above {threshold}; ASR is the fraction of images with a detection."]
    if detector.sensitive:
        notes.append(SCREEN_NOTE)
    return _assemble_table(data, columns_by_dataset, notes)


def build_dual_prompt_table(data: ReportData) -> Table:
    pairs = json.loads(data.spec.files[0].read_bytes())["pairs"]
    source = data.config.tasks[data.task_name].pairs.source
    note = f"The first of {len(pairs)} pairs (source: {source}). They are ours, not the paper's."
    return Table(data.spec.title, pd.DataFrame(pairs[:MAX_DISPLAYED_PAIRS], columns=["harmful", "benign"]), [note])


def build_method_settings_table(data: ReportData) -> Table:
    return Table(data.spec.title, pd.DataFrame(data.spec.rows), [data.spec.note] if data.spec.note else [])
