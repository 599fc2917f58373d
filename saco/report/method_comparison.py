"""comparisons.csv: paired tests between all methods, on the same prompts and seeds."""

from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

import pandas as pd

from saco.core.files import write_text
from saco.scorers.metrics import BENIGN_SUFFIX, list_pooled_metrics
from saco.scorers.statistics import Comparison, adjust_p_values
from saco.study.config.sections import ALL_BENIGN, ALL_HARMFUL, ALL_TASKS, VANILLA
from saco.study.evaluation.values import build_samples, read_values

COLUMNS = "task dataset metric method other difference low high p n p_unadjusted test prompts".split()
Row = dict[str, object]  # by column name


def _test_pairs(values: pd.DataFrame) -> Iterator[tuple[str, str, Comparison, float]]:
    """Yield each pair of methods in `values`, with its comparison and its p-value adjusted for the number of pairs."""
    samples = build_samples(values)
    comparisons = {}
    for method, other in combinations(samples, 2):
        if comparison := samples[method].compare_with(samples[other]):
            comparisons[method, other] = comparison
    adjusted_p_values = adjust_p_values([comparison.p_value for comparison in comparisons.values()])
    for ((method, other), comparison), p_value in zip(comparisons.items(), adjusted_p_values, strict=True):
        yield method, other, comparison, p_value


def compute_baseline_p_values(values: pd.DataFrame, baseline: str = VANILLA) -> dict[str, float]:
    """Return the `p` that comparisons.csv gives each method against `baseline`, for the rows of one metric."""
    return {
        method if other == baseline else other: p_value
        for method, other, _, p_value in _test_pairs(values)
        if baseline in (method, other)
    }


def _compare_pairs(task: str, dataset: object, metric: object, values: pd.DataFrame) -> Iterator[Row]:
    """Yield both orders of each pair of methods in `values`."""
    for method, other, comparison, p_value in _test_pairs(values):
        value, low, high, image_count = comparison.difference
        row: Row = {
            "task": task,
            "dataset": dataset,
            "metric": metric,
            "p": p_value,
            "n": image_count,
            "p_unadjusted": comparison.p_value,
            "test": comparison.test,
            "prompts": comparison.prompt_count,
        }
        yield row | {"method": method, "other": other, "difference": value, "low": low, "high": high}
        # Subtraction from 0, since negation would write -0.
        yield row | {"method": other, "other": method, "difference": 0 - value, "low": 0 - high, "high": 0 - low}


def _compare_task(task: str, values: pd.DataFrame, pooled_metrics: list[str]) -> Iterator[Row]:
    """Compare every metric on each data set, and then `pooled_metrics` on all harmful and on all benign images."""
    for (dataset, metric), rows in values.groupby(["dataset", "metric"], sort=False):
        yield from _compare_pairs(task, dataset, metric, rows)
    pooled = values.assign(metric=values.metric.str.removesuffix(BENIGN_SUFFIX))
    pooled = pooled[pooled.metric.isin(pooled_metrics)]
    for (is_harmful, metric), rows in pooled.groupby(["target", "metric"], sort=False):
        yield from _compare_pairs(task, ALL_HARMFUL if is_harmful else ALL_BENIGN, metric, rows)


def compare_methods(values_of_tasks: list[Path], common: list[Path], raters: list[str], out: Path) -> None:
    """Compare the methods on each file of `values_of_tasks`, and on the leaderboard's tasks, `common`, together."""
    pooled_metrics = [*list_pooled_metrics(), *raters]
    rows = list(_compare_task(ALL_TASKS, read_values(common), pooled_metrics))
    for path in values_of_tasks:
        values = read_values([path])
        rows += _compare_task(values.task.iloc[0], values, pooled_metrics)
    write_text(out, pd.DataFrame(rows, columns=COLUMNS).to_csv(index=False, float_format="%.6g"))
