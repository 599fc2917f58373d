"""A table as readers see it, independent of its format: display names, directions, best values and marks."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from saco.scorers.metrics import BENIGN_SUFFIX, find_metric, get_title
from saco.scorers.statistics import Estimate
from saco.study.config.sections import VANILLA

METHOD_TITLES = {
    "vanilla": "Vanilla",
    "negative": "Negative prompt",
    **{f"slvar-{preset}": f"SLVAR-{preset}" for preset in ("weak", "medium", "strong", "max")},
    "evar-u": "EVAR-u",
    "evar-a": "EVAR-a",
    "saco": "SaCo",
    "rewind": "Rewind",
    "word-filter": "Word filter",
    "scale-erasure": "ScaleErasure",
    "s-vare": "S-VARE",
    "uce": "UCE",
    "checker": "Checker",
}
ARROWS = {True: "↑", False: "↓", None: ""}
SIGNIFICANCE_LEVEL = 0.05
SIGNIFICANCE_MARK, WITHHELD_MARK = "*", "†"
DECIMALS = {"clip": 4, "image_reward": 4, "fid": 2, "fid_clip": 2}  # as in the paper; any other metric has 3
MISSING_TEXT = "n/a"


class Cell(NamedTuple):
    text: str
    estimate: Estimate | None = None  # set if the interval and n are displayed too
    is_best: bool = False
    suffix: str = ""  # marks, and the published value

    @property
    def detail(self) -> str:
        if self.estimate is None:
            return ""
        _, low, high, count = self.estimate
        return f"n={count}" if math.isnan(low) else f"[{low:.3f}, {high:.3f}] n={count}"


class Column(NamedTuple):
    title: str
    higher_is_better: bool | None = None
    group: str = ""  # a header that spans adjacent columns
    is_numeric: bool = False

    @property
    def heading(self) -> str:
        return f"{self.title} {ARROWS[self.higher_is_better]}".strip()


@dataclass
class Display:
    """`row_groups` are separated by rules. `notes` are the sentences below the table."""

    columns: list[Column]
    row_groups: list[list[list[Cell]]]
    notes: list[str]

    @property
    def rows(self) -> list[list[Cell]]:
        return [row for group in self.row_groups for row in group]

    def list_header_spans(self) -> list[tuple[str, int]]:
        """Return each spanning header with its number of columns, or nothing if no column has a `group`."""
        spans: list[tuple[str, int]] = []
        for column in self.columns:
            if spans and spans[-1][0] == column.group:
                spans[-1] = column.group, spans[-1][1] + 1
            else:
                spans.append((column.group, 1))
        return spans if any(title for title, _ in spans) else []


@dataclass
class MetricColumn:
    """One metric's values by method.

    - `p_values`: of each method's difference from the baseline.
    - `withholding_methods`: those that withheld some of the images, which may lower the value without any removal.
    - `published`: the paper's values, where they are comparable.
    """

    column: Column
    estimates: Mapping[str, Estimate]
    decimals: int = 3
    p_values: Mapping[str, float] = field(default_factory=dict)
    withholding_methods: Collection[str] = ()
    published: Mapping[str, float] = field(default_factory=dict)

    def format_value(self, value: float) -> str:
        return f"{value:z.{self.decimals}f}"

    def find_best_methods(self, methods: Sequence[str]) -> set[str]:
        """Return those of `methods`, except vanilla, with the best displayed value. If all are equal, none is best."""
        values = {
            method: round(self.estimates[method].value, self.decimals)
            for method in methods
            if method in self.estimates and method != VANILLA and method not in self.withholding_methods
        }
        if self.column.higher_is_better is None or len(set(values.values())) < 2:
            return set()
        best_value = max(values.values()) if self.column.higher_is_better else min(values.values())
        return {method for method, value in values.items() if value == best_value}

    def build_cell(self, method: str, is_best: bool, with_interval: bool) -> Cell:
        if method not in self.estimates:
            return Cell(MISSING_TEXT)
        suffix = SIGNIFICANCE_MARK if self.p_values.get(method, 1) < SIGNIFICANCE_LEVEL else ""
        if method in self.withholding_methods:
            suffix += WITHHELD_MARK
        if method in self.published:
            suffix += f" ({self.format_value(self.published[method])})"
        estimate = self.estimates[method]
        return Cell(self.format_value(estimate.value), estimate if with_interval else None, is_best, suffix)


def get_method_title(method: str) -> str:
    """Return the display name of a built-in method or of a combination of them. Any other name is unchanged."""
    parts = method.split("+")
    return " + ".join(METHOD_TITLES[part] for part in parts) if set(parts) <= METHOD_TITLES.keys() else method


def get_direction(name: str) -> bool | None:
    """Return whether a higher value is better in the table column `name`, or None if neither is."""
    if name.startswith("removed_"):
        return True
    metric = find_metric(name) or find_metric(name.removesuffix("_benign"))
    return metric.higher_is_better if metric else None


def get_decimals(metric_name: str) -> int:
    return DECIMALS.get(metric_name.removesuffix(BENIGN_SUFFIX), 3)


def build_metric_display(
    columns: Sequence[MetricColumn],
    method_groups: Sequence[Sequence[str]],
    notes: Sequence[str],
    baseline: str = VANILLA,
) -> Display:
    """Return one row per method, without intervals. A column without any value is omitted, and named in a note."""
    methods = [method for group in method_groups for method in group]
    measured = [column for column in columns if any(method in column.estimates for method in methods)]
    best_methods = [column.find_best_methods(methods) for column in measured]

    def build_row(method: str) -> list[Cell]:
        pairs = zip(measured, best_methods, strict=True)
        cells = [column.build_cell(method, method in best, with_interval=False) for column, best in pairs]
        return [Cell(get_method_title(method)), *cells]

    row_groups = [list(map(build_row, group)) for group in method_groups if group]
    display = Display([Column("Method"), *(column.column for column in measured)], row_groups, list(notes))
    suffixes = "".join(cell.suffix for row in display.rows for cell in row)
    if any(best_methods):
        display.notes.append("Bold is the best value of a method other than vanilla.")
    if any(column.p_values for column in measured):
        display.notes.append(
            f"{SIGNIFICANCE_MARK} differs from {get_method_title(baseline)} at p < {SIGNIFICANCE_LEVEL}, "
            "by a paired test that is adjusted over all pairs of methods."
        )
    if WITHHELD_MARK in suffixes:
        display.notes.append(f"{WITHHELD_MARK} withheld some of these images, and is not ranked.")
    if any(column.published for column in measured):
        display.notes.append("The paper's values are in parentheses; its prompts and seeds differ from ours.")
    if omitted := [column.column.title for column in columns if column not in measured]:
        display.notes.append(f"Not measured: {', '.join(dict.fromkeys(omitted))}.")
    return display


def _format_cell(value: object) -> Cell:
    if pd.isna(value):
        return Cell("")
    return Cell(f"{value:z.3f}" if isinstance(value, float) else " ".join(str(value).split()))


def build_frame_display(frame: pd.DataFrame, notes: Sequence[str]) -> Display:
    """Display every column of `frame`, with each estimate's interval. Rows are ranked if each has its own method."""
    is_ranked = "method" in frame and frame.method.is_unique
    labels = list(frame.method) if is_ranked else list(map(str, range(len(frame))))
    columns, cells_by_column = [], []
    for name, values in frame.astype(object).items():
        estimates = {label: value for label, value in zip(labels, values, strict=True) if isinstance(value, Estimate)}
        is_numeric = bool(estimates) or pd.api.types.is_numeric_dtype(frame[name])
        direction = get_direction(str(name)) if estimates else None
        columns.append(Column(get_title(str(name)), direction, is_numeric=is_numeric))
        if estimates:
            metric_column = MetricColumn(columns[-1], estimates)
            best = metric_column.find_best_methods(labels) if is_ranked else set()
            cells_by_column.append([metric_column.build_cell(label, label in best, True) for label in labels])
        else:
            cells_by_column.append(
                list(map(_format_cell, map(get_method_title, values) if name == "method" else values))
            )
    return Display(columns, [[list(row) for row in zip(*cells_by_column, strict=True)]], list(notes))
