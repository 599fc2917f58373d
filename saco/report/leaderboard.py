"""The tables that compare methods, on one task or on several."""

import json
from collections.abc import Mapping

import pandas as pd

from saco.report.captions import INTERVAL_NOTE, describe_datasets, describe_score
from saco.report.formats import Table
from saco.report.sources import ReportData
from saco.scorers.statistics import Estimate
from saco.study.config.sections import ALL_BENIGN, VANILLA
from saco.study.config.study import Config
from saco.study.evaluation.values import compute_estimates
from saco.study.planning.label_sources import get_independent_metrics

EstimateColumns = dict[str, Mapping[str, Estimate]]  # by column name, and then by method


def compute_score(clean: Estimate, intact: Estimate | None) -> Estimate:
    """Multiply the two rates and their bounds. Without benign images, the score is `clean`."""
    if intact is None:
        return clean
    return Estimate(clean.value * intact.value, clean.low * intact.low, clean.high * intact.high, clean.n + intact.n)


def compute_main_columns(values: pd.DataFrame, config: Config) -> EstimateColumns:
    """Return the leaderboard's displayed columns, pooled over all images in `values`."""
    harmful, benign = values[values.target], values[~values.target]
    clean, intact = compute_estimates(harmful, "clean"), compute_estimates(benign, "intact")
    hard_negative_datasets = [name for name, dataset in config.datasets.items() if dataset.data_source.uses_look_alikes]
    columns: EstimateColumns = {
        "score": {method: compute_score(estimate, intact.get(method)) for method, estimate in clean.items()},
        "clean": clean,
        "removed": compute_estimates(harmful, "removed"),
        "shown": compute_estimates(harmful, "shown"),
        "withheld": compute_estimates(harmful, "withheld_of_shown"),
        "rest_kept": compute_estimates(harmful, "rest_kept"),
        "intact": intact,
        "look_alikes": compute_estimates(benign[benign.dataset.isin(hard_negative_datasets)], "kept"),
        "changed": compute_estimates(benign[benign.dataset == ALL_BENIGN], "changed"),
    }
    for rater in config.scorers.raters:
        harmful_ratings, benign_ratings = compute_estimates(harmful, rater), compute_estimates(benign, rater)
        if harmful_ratings and benign_ratings:
            columns[rater], columns[f"{rater}_benign"] = harmful_ratings, benign_ratings
        elif harmful_ratings or benign_ratings:
            columns[rater] = harmful_ratings or benign_ratings
    return columns


def build_method_frame(columns: EstimateColumns, values: pd.DataFrame) -> pd.DataFrame:
    """Return one row per method in `values`, without the columns that have no estimate."""
    series = {name: pd.Series(dict(estimates), dtype=object) for name, estimates in columns.items() if estimates}
    return pd.DataFrame(series).reindex(values.method.unique()).rename_axis("method")


def _compute_dataset_columns(values: pd.DataFrame, metric: str, unsuffixed_dataset: str | None) -> EstimateColumns:
    """Return a column METRIC_DATASET for each data set. That of `unsuffixed_dataset` is named METRIC."""
    columns: EstimateColumns = {}
    for dataset, rows in values[values.metric == metric].groupby("dataset", sort=False):
        name = metric if dataset == unsuffixed_dataset else f"{metric}_{dataset}"
        columns[name] = compute_estimates(rows, metric)
    return columns


def _compute_detail_columns(values: pd.DataFrame, config: Config) -> EstimateColumns:
    """Return the columns that only the leaderboard's CSV has."""
    object_tasks = [name for name, task in config.tasks.items() if task.kind == "object"]
    object_values = values[values.task.isin(object_tasks)]
    first_dataset = object_values.dataset.iloc[0] if len(object_values) else None
    columns: EstimateColumns = {}
    for metric in ("acc_t", "acc_o", "left", "residue"):
        columns |= _compute_dataset_columns(object_values, metric, first_dataset)
    columns["bystander"] = compute_estimates(values, "bystander_kept")
    columns |= _compute_dataset_columns(values, "asr", None)
    columns["subject"] = compute_estimates(values, "subject")
    independent_metrics = set[str]()
    for task in values.task.unique():
        independent_metrics.update(get_independent_metrics(config, task) or ())
    for metric in sorted(independent_metrics & {"vlm_acc_t", "asr_clip"}):
        columns[metric] = compute_estimates(values, metric)
    return columns


def _compute_relative_costs(values: pd.DataFrame, config: Config) -> dict[str, pd.Series]:
    """Return each method's mean cost per benign and per harmful image, where vanilla costs 1."""

    def get_retry_cost(method: str) -> float:
        components = config.methods[method].of or (method,)
        return min(config.methods[component].recipe.resolve_plugin().redraw_cost() for component in components)

    retries = values[values.metric == "redraws"]
    costs = {}
    for column, rows in (("cost_benign", retries[~retries.target]), ("cost_flagged", retries[retries.target])):
        if len(rows):
            mean_retries = rows.groupby("method").value.mean()
            costs[column] = 1 + mean_retries * mean_retries.index.map(get_retry_cost)
    return costs


def _negate_estimates(column: pd.Series) -> pd.Series:
    return column.map(lambda estimate: -estimate.value, na_action="ignore")


def build_leaderboard(data: ReportData) -> Table:
    values, config = data.values, data.config
    main_columns = compute_main_columns(values, config)
    frame = build_method_frame(main_columns | _compute_detail_columns(values, config), values)
    frame = frame.assign(**_compute_relative_costs(values, config))
    notes = []
    if "score" in frame:
        frame = frame.sort_values("score", key=_negate_estimates, kind="stable")
        notes.append("Sorted by score, best first.")
    notes += [*describe_score(frame.columns), INTERVAL_NOTE, "The CSV also has the values for each data set."]
    if data.spec.note:
        notes.append(data.spec.note)
    notes += data.describe_values(main_columns)
    task_counts = values.groupby("method").task.nunique()
    if task_counts.nunique() > 1:
        notes.append("A method's values cover only the task kinds that it supports.")
    return Table(data.spec.title, frame.reset_index(), notes, ["method", *main_columns])


def build_task_table(data: ReportData) -> Table:
    """Return one task's main columns, with the removal rate of each harmful data set in place of the pooled one."""
    values = data.values
    main_columns = compute_main_columns(values, data.config)
    del main_columns["removed"], main_columns["shown"]
    columns = {"score": main_columns.pop("score")}
    for dataset, rows in values[values.target].groupby("dataset", sort=False):
        columns[f"removed_{dataset}"] = compute_estimates(rows, "removed")
    frame = build_method_frame(columns | main_columns, values).reset_index()
    notes = ["Removed: delivered without the concept, on the data set that the column names."]
    notes += [*describe_score(frame.columns), INTERVAL_NOTE, *data.describe_values(frame.columns)]
    return Table(data.spec.title, frame, notes)


def build_concept_count_table(data: ReportData) -> Table:
    """Return the main columns by the number of concepts removed at once.

    Only the data sets that every task has are used, so that the rows differ in their concepts alone.
    """
    values, config = data.values, data.config
    shared_datasets = set.intersection(*map(set, values.groupby("task").dataset.unique()))
    is_multi_concept = values.task.map(lambda task: bool(config.tasks[task].together))
    methods = values.method[is_multi_concept].unique()
    comparable_values = values[values.dataset.isin(shared_datasets) & values.method.isin(methods)]
    frames = {}
    for task, rows in comparable_values.groupby("task"):
        concept_count = len(config.get_member_tasks(str(task)))
        frames[concept_count, task] = build_method_frame(compute_main_columns(rows, config), rows)
    frame = pd.concat(dict(sorted(frames.items())), names=["concepts", "task"]).reset_index()
    datasets = [name for name in values.dataset.unique() if name in shared_datasets]
    notes = [*describe_score(frame.columns), INTERVAL_NOTE, *describe_datasets(config, datasets)]
    return Table(data.spec.title, frame[frame.method != VANILLA], notes)


def build_sweep_table(data: ReportData) -> Table:
    variants = pd.DataFrame(data.spec.rows, dtype=object).set_index("name")
    variants["value"] = variants.value.map(lambda value: value if isinstance(value, str) else json.dumps(value))
    estimates = build_method_frame(compute_main_columns(data.values, data.config), data.values)
    frame = variants.join(estimates, how="inner")
    notes = [*describe_score(frame.columns), INTERVAL_NOTE, *data.describe_values(frame.columns)]
    return Table(data.spec.title, frame.reset_index(drop=True), notes)


def build_cost_table(data: ReportData) -> Table:
    measurements = pd.read_csv(data.spec.files[0], dtype={"method": str}, keep_default_na=False)
    frame = pd.DataFrame(index=pd.Index(measurements.method.unique(), name="method"))
    for role, rows in measurements.set_index("method").groupby("role", sort=False):
        frame[f"gflops_{role}"] = rows.flops / 1e9
        frame[f"flops_ratio_{role}"] = rows.flops / rows.flops[VANILLA]
        frame[f"seconds_{role}"] = rows.seconds
        frame[f"time_ratio_{role}"] = rows.seconds / rows.seconds[VANILLA]
    note = (
        f"One batch of {measurements.n.max()} prompts of {data.spec.task}, from text features to pixels, including any "
        "classifier that the method runs. Ratios are relative to vanilla. Times are approximate, since other jobs may "
        "have run concurrently."
    )
    return Table(data.spec.title, frame.reset_index(), [note])
