"""The results that one table or chart is built from."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from saco.report.captions import describe_datasets, describe_shared_judge
from saco.scorers.statistics import Estimate
from saco.study.config.study import Config
from saco.study.evaluation.values import read_values
from saco.study.planning.label_sources import get_independent_metrics
from saco.study.planning.tables import TableSpec
from saco.study.stages.summarise import read_summaries

MetricColumns = dict[str, pd.Series]  # by column name; each series holds one `Estimate` per method


@dataclass
class ReportData:
    """Reads the files that `spec` names, each on first use."""

    spec: TableSpec
    config: Config

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per method, data set and metric."""
        return read_summaries(self.spec.summaries)

    @cached_property
    def values(self) -> pd.DataFrame:
        """One row per image and metric."""
        return read_values(self.spec.values)

    @property
    def task_name(self) -> str:
        return str(self.spec.task)

    @property
    def rater_names(self) -> list[str]:
        return list(self.config.scorers.raters)

    @property
    def method_names(self) -> list[str]:
        return list(self.summary.method.unique())

    @property
    def independent_metrics(self) -> list[str]:
        """The task's metrics that do not depend on the judge that labels images for the methods."""
        return get_independent_metrics(self.config, self.task_name) or []

    def get_dataset_names(self, role: str) -> list[str]:
        """Return the task's data sets whose role is `role`."""
        names = self.config.tasks[self.task_name].datasets
        return [name for name in names if self.config.datasets[name].role == role]

    def describe_values(self, columns: Collection[str] = ()) -> list[str]:
        """Return the caption's sentences on the data sets and the judge of `values`, for a table with `columns`."""
        values = self.values
        # For an object, ground truth decides these metrics wherever it knows the object.
        tasks_with_ground_truth = set(values.task[values.metric == "truth_t"])
        judged_tasks = [task for task in values.task.unique() if task not in tasks_with_ground_truth]
        return [
            *describe_datasets(self.config, values.dataset.unique()),
            *describe_shared_judge(self.config, judged_tasks, values.method.unique(), columns),
        ]

    def get_column(self, dataset: str | None, metric: str) -> pd.Series:
        """Return each method's `Estimate` of `metric` on `dataset`, or NaN where it has none."""
        rows = self.summary[(self.summary.dataset == dataset) & (self.summary.metric == metric)]
        estimates = {row.method: Estimate(row.value, row.low, row.high, int(row.n)) for row in rows.itertuples()}
        return pd.Series(estimates, dtype=object).reindex(self.method_names)

    def get_columns(self, dataset: str | None, *metrics: str) -> MetricColumns:
        return {metric: self.get_column(dataset, metric) for metric in metrics}

    def get_rater_columns(self, dataset: str | None, suffix: str = "") -> MetricColumns:
        """Return the raters with values on `dataset`, except ImageReward, which has a fixed column."""
        columns = self.get_columns(dataset, *(name for name in self.rater_names if name != "image_reward"))
        return {name + suffix: column for name, column in columns.items() if column.notna().any()}
