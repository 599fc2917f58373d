"""A finished study's results as DataFrames, images and LaTeX tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from PIL import Image

from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.report.captions import format_caption
from saco.report.latex import format_latex
from saco.report.metric_table import BENCHMARK_METRICS, build_metric_columns, build_pooled_display
from saco.report.page import read_page_item
from saco.report.result_images import ImageReader, find_image_lists, get_task_name
from saco.report.run_comparison import compare_runs
from saco.study.config.sections import VANILLA
from saco.study.evaluation.values import read_values
from saco.study.stages.summarise import TEXT_COLUMNS, read_summaries

LEADING_COLUMNS = ["task", "method", "dataset", "set", "index", "prompt", "seed", "target", "verdict"]
MAX_NAMES_IN_REPR = 6


def _select_names(requested: Sequence[str] | None, available: Sequence[str], kind: str) -> list[str]:
    names = [requested] if isinstance(requested, str) else list(available if requested is None else requested)
    for name in names:
        if name not in available:
            raise SacoError(f"The results have no {kind} {name!r}. Choose from {', '.join(available)}.")
    if not names:
        raise SacoError(f"{kind}s must name at least one {kind}.")
    return names


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= MAX_NAMES_IN_REPR else str(len(names))


@dataclass(repr=False, eq=False)
class Results:
    """The results of one study on one backbone, as `saco.load_results` returns them. Files are read on first use."""

    directory: Path
    _list_paths: dict[str, Path]  # each task's image list
    _reader: ImageReader

    def _get_paths(self, tasks: Sequence[str], suffix: str) -> list[Path]:
        return [self._list_paths[task].with_name(task + suffix) for task in tasks]

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks."""
        return list(self._list_paths)

    @property
    def methods(self) -> list[str]:
        """The names of the methods, in the config's order."""
        return list(self.summary.method.unique())

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per task, method, data set and metric, with the columns of `summary.csv`."""
        return read_summaries(self._get_paths(self.tasks, ".csv"))

    @cached_property
    def images(self) -> pd.DataFrame:
        """One row per task, method and image, with its prompt, seed, verdict and scores."""
        frames = [self._reader.read_list(path).assign(task=task) for task, path in self._list_paths.items()]
        images = pd.concat(frames, ignore_index=True)
        images.attrs = {}
        return images[list(dict.fromkeys([*LEADING_COLUMNS, *images]))]

    @cached_property
    def comparisons(self) -> pd.DataFrame:
        """One row per paired test between two methods, with the columns of `comparisons.csv`."""
        tables = self.directory / "tables"
        paths = tables / "comparisons.csv", tables / "summary.csv"
        backbone = self.summary.backbone[0]
        if not paths[0].is_file() or (paths[1].is_file() and read_summaries(paths[1:]).backbone[0] != backbone):
            raise SacoError(f"{paths[0]} is not built for {backbone}. Run the study without a target.")
        dtypes = dict.fromkeys([*TEXT_COLUMNS, "other"], str)
        return pd.read_csv(paths[0], dtype=dtypes, keep_default_na=False, na_values=[""])

    def _find_row(self, row: Any, method: str | None = None) -> tuple[Path, pd.DataFrame]:
        """Return the image list of `row`, and the stored row with its key: the caller's copy may have been edited."""
        fields = row._asdict() if hasattr(row, "_asdict") else row
        if isinstance(fields, pd.DataFrame) and len(fields) == 1:
            fields = fields.iloc[0]
        try:
            task, set_name, index = str(fields["task"]), str(fields["set"]), int(fields["index"])
            path, method = self._list_paths[task], method or fields["method"]
        except (KeyError, TypeError, ValueError, IndexError):
            raise SacoError("row must be one row of results.images, such as results.images.iloc[0].") from None
        images = self._reader.read_list(path)
        rows = images[(images.method == method) & (images.set == set_name) & (images["index"] == index)]
        if rows.empty:
            raise SacoError(f"The task {task} has no image {index} of {set_name} under the method {method!r}.")
        return path, rows

    def get_image(self, row: Any) -> Image.Image:
        """Return the image of `row`, a row of `images`. It is pixelated if NudeNet detects nudity in it.

        Raises `SafetyError` for an image of a sensitive set, and `SacoError` for a withheld one.
        """
        return self._reader.read_image(*self._find_row(row))

    def get_comparison(self, row: Any) -> Image.Image:
        """Return the vanilla image of `row` to the left of its own, which is gray if it was withheld.

        Under a method with gates, a panel between them has the gates' logit map in red, and the regenerated region
        outlined, over the vanilla image.
        """
        return self._reader.render_comparison(*self._find_row(row), self._find_row(row, VANILLA)[1])

    def to_latex(
        self,
        metrics: Sequence[str] | None = None,
        methods: Sequence[str] | None = None,
        tasks: Sequence[str] | None = None,
        baseline: str | None = None,
        caption: str | None = None,
    ) -> str:
        """Return a LaTeX table of `metrics` by method, with the best values in bold and marks for significance.

        - `metrics`: names from `summary`, or `score`. A metric of both kinds of image is NAME on the harmful ones and
          NAME_benign on the others. By default, the benchmark's metrics that were measured.
        - `methods`: the rows, by default all. The tests are adjusted over all methods, whichever are shown.
        - `tasks`: the tasks to pool. By default, those on which all of `methods` ran.
        - `baseline`: the method that each is tested against. By default vanilla, or else the first method.
        - `caption`: plain text.
        """
        methods = _select_names(methods, self.methods, "method")
        [baseline] = _select_names(
            [baseline or (VANILLA if VANILLA in self.methods else methods[0])], self.methods, "method"
        )
        methods_by_task = self.summary.groupby("task").method.agg(set)
        common_tasks = [task for task in self.tasks if methods_by_task[task] >= {*methods, baseline}]
        tasks = _select_names(tasks, self.tasks, "task") if tasks is not None else common_tasks
        if not tasks or not set(tasks) <= set(common_tasks):
            raise SacoError(
                f"Not all of {', '.join(methods)} ran on every task. Tasks with all of them: {common_tasks}."
            )
        values = read_values(self._get_paths(tasks, ".values.parquet"))
        values = values[values.method.isin(set.intersection(*methods_by_task[tasks]))]
        names = [metrics] if isinstance(metrics, str) else metrics or BENCHMARK_METRICS
        columns = list(
            build_metric_columns(values, self.summary[self.summary.task.isin(tasks)], names, baseline).values()
        )
        if metrics is None:
            columns = [column for column in columns if column.estimates]
        display = build_pooled_display(columns, methods, baseline, [f"Tasks: {', '.join(tasks)}."])
        scorer_lists = (self._reader.read_list(self._list_paths[task]).attrs.get("scorers", "") for task in tasks)
        scorers = ", ".join(dict.fromkeys(name for names in scorer_lists for name in names.split(", ") if name))
        footnote = format_caption(self.summary.backbone[0], scorers, display.notes)
        return format_latex(display, (caption or "Concept removal by method").rstrip("."), footnote, "results", None)

    def compare_with(self, other: "Results") -> pd.DataFrame:
        """Return one row per task, method, data set and metric that both runs have.

        The columns are `value`, `other_value` and their `difference`. Where both runs measured the same prompts and
        seeds, `low`, `high`, `p_unadjusted` and `p` are those of a paired test; `p` is adjusted over all rows.
        """
        tasks = [task for task in self.tasks if task in other.tasks]
        if not tasks:
            raise SacoError(f"The runs have no task in common: {self.tasks} and {other.tasks}.")
        return compare_runs(
            *((run.summary, read_values(run._get_paths(tasks, ".values.parquet")), run.images) for run in (self, other))
        )

    def __repr__(self) -> str:
        return (
            f"<Results in {self.directory}: backbone {self.summary.backbone[0]}; "
            f"tasks: {_format_names(self.tasks)}; methods: {_format_names(self.methods)}>"
        )

    def _repr_html_(self) -> str | None:
        """Display the study's main table, which has neither images nor prompts."""
        paths = (self.directory / "tables" / f"{stem}.html" for stem in ("metrics", "leaderboard"))
        path = next((path for path in paths if path.is_file()), None)
        return read_page_item(path) if path else None


def load_results(
    directory: PathLike = "results", backbone: str | None = None, model: str | None = None, device: str | None = None
) -> Results:
    """Open the results of `saco run` or `saco score`. No model is loaded until an image is decoded.

    - `directory`: the results directory, or that of a subset under its `subsets/`.
    - `backbone`: required if the directory has results of several backbones.
    - `model`: the model's directory, if it has moved since the run.
    - `device`: the device that decodes images. By default a GPU, if one is available.
    """
    paths = find_image_lists(Path(directory), backbone)
    if len(backbones := {path.parents[1].name for path in paths}) > 1:
        raise SacoError(f"{directory} has results on {', '.join(sorted(backbones))}. Give backbone one of them.")
    return Results(Path(directory), {get_task_name(path): path for path in paths}, ImageReader(model, device))
