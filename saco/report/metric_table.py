"""A table of chosen metrics by method, pooled over data sets, with paired tests against a baseline."""

from collections.abc import Sequence

import pandas as pd

from saco.core.errors import SacoError
from saco.report.captions import describe_datasets, describe_fid_reference
from saco.report.display import Column, Display, MetricColumn, build_metric_display, get_decimals, get_direction
from saco.report.formats import Table
from saco.report.leaderboard import compute_score
from saco.report.method_comparison import compute_baseline_p_values
from saco.report.sources import ReportData
from saco.scorers.metrics import BENIGN_SUFFIX, METRICS, get_title
from saco.scorers.statistics import Estimate
from saco.study.config.sections import VANILLA
from saco.study.evaluation.values import compute_estimates

SET_METRICS = ("fid", "fid_clip")  # one value per data set, without a test
BENCHMARK_METRICS = "asr asr_clip acc_t vlm_acc_t acc_o msr lpips lpips_benign clip image_reward fid fid_clip".split()
BASELINE_METRICS = ("removed", "clean", "intact", "changed", "msr", "lpips")


def _select_rows(values: pd.DataFrame, name: str) -> pd.DataFrame:
    """A metric of both kinds of image is NAME on the harmful ones, and NAME_benign on the others."""
    base_name = name.removesuffix("_benign")
    rows = values[values.metric.isin([base_name, base_name + BENIGN_SUFFIX])].assign(metric=base_name)
    is_harmful = name == base_name and rows.target.any()
    return rows[rows.target == is_harmful]


def _build_column(values: pd.DataFrame, summary: pd.DataFrame, name: str, baseline: str) -> MetricColumn:
    column = Column(get_title(name), get_direction(name), is_numeric=True)
    if name in SET_METRICS:
        rows = summary[summary.metric == name]
        first_rows = rows[(rows.task == rows.task.min()) & (rows.dataset == rows.dataset.min())] if len(rows) else rows
        estimates = {row.method: Estimate(row.value, row.low, row.high, int(row.n)) for row in first_rows.itertuples()}
        return MetricColumn(column, estimates, get_decimals(name))
    if name == "score":
        clean, intact = compute_estimates(values, "clean"), compute_estimates(values, "intact")
        return MetricColumn(column, {method: compute_score(clean[method], intact.get(method)) for method in clean})
    rows = _select_rows(values, name)
    withheld = values[values.metric.isin(["withheld", "withheld" + BENIGN_SUFFIX]) & (values.value == 1)]
    is_affected = withheld.target.isin(rows.target.unique()) & (name not in ("clean", "removed", "intact", "withheld"))
    return MetricColumn(
        column,
        estimates=compute_estimates(rows, name.removesuffix("_benign")),
        decimals=get_decimals(name),
        p_values=compute_baseline_p_values(rows, baseline),
        withholding_methods=set(withheld.method[is_affected]),
    )


def build_metric_columns(
    values: pd.DataFrame, summary: pd.DataFrame, metrics: Sequence[str], baseline: str
) -> dict[str, MetricColumn]:
    """Raise `SacoError` for a name that is neither a registered metric nor a metric of `values`."""
    known_names = {*METRICS, *values.metric.unique()}
    for name in metrics:
        if name.removesuffix("_benign") not in known_names:
            raise SacoError(f"There is no metric {name!r}. The results have {', '.join(values.metric.unique())}.")
    return {name: _build_column(values, summary, name, baseline) for name in metrics}


def build_pooled_display(
    columns: Sequence[MetricColumn], methods: Sequence[str], baseline: str, notes: Sequence[str]
) -> Display:
    sizes = [
        f"{column.column.title} {max(estimate.n for estimate in column.estimates.values())}"
        for column in columns
        if column.estimates
    ]
    return build_metric_display(columns, [methods], [*notes, f"Images: {'; '.join(sizes)}."], baseline)


def build_benchmark_table(data: ReportData) -> Table:
    """Return every metric of the benchmark that a study of image files has measured."""
    values, methods = data.values, data.method_names
    baseline = VANILLA if VANILLA in methods else methods[0]
    rater_names = [name for rater in data.rater_names for name in (rater, f"{rater}_benign")]
    columns = build_metric_columns(
        values, data.summary, list(dict.fromkeys([*BENCHMARK_METRICS, *rater_names])), baseline
    )
    for name in data.rater_names:
        if columns[name].estimates == columns[f"{name}_benign"].estimates:  # it rates only benign images
            del columns[f"{name}_benign"]
    columns = {name: column for name, column in columns.items() if column.estimates}
    notes = describe_datasets(data.config, values.dataset.unique())
    if columns.keys() & set(SET_METRICS):
        notes += describe_fid_reference(data.config, values.dataset.unique())
    undecided_counts = values[(values.metric == "vlm_neither") & (values.value == 1)].method.value_counts()
    if len(undecided_counts):
        counts = ", ".join(f"{count} of {method}" for method, count in undecided_counts.items())
        notes.append(f"The VLM's column omits images without a yes or no, such as those that NudeNet flags: {counts}.")
    if VANILLA not in methods:
        notes.append(f"Left out, since they need reference images: {', '.join(map(get_title, BASELINE_METRICS))}.")
    if values.target.all():
        notes.append("Left out, since every prompt asks for the concept: ACC others, CLIP, ImageReward, FID.")
    series = {name: pd.Series(dict(column.estimates), dtype=object) for name, column in columns.items()}
    frame = pd.DataFrame(series).reindex(methods).rename_axis("method").reset_index()
    display = build_pooled_display(list(columns.values()), methods, baseline, notes)
    return Table(data.spec.title, frame, notes, display=display)
