"""The charts, as PNG and PDF. They have no title, since their caption gives it."""

import colorsys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from saco.books.book import Book
from saco.books.record import ErrorRates
from saco.core.files import write_atomically
from saco.report.captions import format_caption
from saco.report.display import get_method_title
from saco.report.leaderboard import (
    build_concept_count_table,
    build_method_frame,
    build_sweep_table,
    compute_main_columns,
)
from saco.report.sources import ReportData
from saco.scorers.metrics import get_title
from saco.scorers.statistics import Estimate
from saco.study.config.study import Config
from saco.study.planning.label_sources import describe_scorers
from saco.study.planning.tables import TableSpec

RC_PARAMS = {**sns.axes_style("whitegrid"), "text.parse_math": False, "pdf.fonttype": 42}
FRACTION_AXIS_LIMITS = (-0.04, 1.04)
PANEL_INCHES, LEGEND_INCHES = 4.0, 1.8
ERROR_BAR_NOTE = "Error bars are 95% confidence intervals."


class Chart(NamedTuple):
    figure: Figure
    footer_notes: list[str]


class MethodStyle(NamedTuple):
    color: str | tuple[float, float, float]
    marker: str


BUILTIN_METHOD_STYLES = {
    "vanilla": MethodStyle("#4d4d4d", "o"),
    "negative": MethodStyle("#a6761d", "v"),
    "word-filter": MethodStyle("#e6ab02", "P"),
    "slvar-weak": MethodStyle("#a6cee3", "^"),
    "slvar-medium": MethodStyle("#6baed6", "^"),
    "slvar-strong": MethodStyle("#2b7bba", "^"),
    "slvar-max": MethodStyle("#08306b", "^"),
    "evar-u": MethodStyle("#a1d99b", "s"),
    "evar-a": MethodStyle("#1b7837", "s"),
    "saco": MethodStyle("#f4711f", "D"),
    "rewind": MethodStyle("#d7191c", "*"),
    "scale-erasure": MethodStyle("#17becf", "<"),
    "s-vare": MethodStyle("#7b3294", "X"),
    "uce": MethodStyle("#c2a5cf", "h"),
    "checker": MethodStyle("#e7569f", ">"),
}


def get_method_style(method: str) -> MethodStyle:
    """Return a style that depends only on the method's name, so that it is the same in every study."""
    if method in BUILTIN_METHOD_STYLES:
        return BUILTIN_METHOD_STYLES[method]
    name_hash = zlib.crc32(method.encode())
    hue, brightness = name_hash % 360 / 360, 0.5 + name_hash // 360 % 4 / 10
    return MethodStyle(colorsys.hsv_to_rgb(hue, 0.8, brightness), "pd8H"[name_hash // 1440 % 4])


def _create_panels(column_count: int, row_count: int = 1) -> tuple[Figure, list[list[Axes]]]:
    figure = Figure((PANEL_INCHES * column_count + LEGEND_INCHES, 3.7 * row_count + 0.7), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False).tolist()


def _compute_error_bars(estimates: Sequence[Estimate]) -> tuple[np.ndarray, np.ndarray]:
    """Return the N values, and their distances to the lower and upper bounds as 2 x N."""
    values, lower_bounds, upper_bounds, _ = np.array(list(estimates)).T
    return values, np.array([values - lower_bounds, upper_bounds - values]).clip(min=0)


def _plot_series(
    axes: Axes, method: str, x: np.ndarray, estimates: Sequence[Estimate], x_errors: np.ndarray | None = None
) -> None:
    y, y_errors = _compute_error_bars(estimates)
    style = get_method_style(method)
    marker_size = 13 if style.marker == "*" else 8
    container = axes.errorbar(
        x, y, y_errors, x_errors, label=method, markersize=marker_size, mec="white", mew=0.5, **style._asdict()
    )
    _, _, error_bars = container.lines
    for error_bar in error_bars:
        error_bar.set(alpha=0.45, linewidth=1)


def _add_legend(figure: Figure) -> None:
    """Add one entry per method, without its error bars."""
    lines_by_method = {}
    for axes in figure.axes:
        for container, method in zip(*axes.get_legend_handles_labels(), strict=True):
            lines_by_method[method] = container[0]  # type: ignore[index]
    figure.legend(
        list(lines_by_method.values()),
        list(map(get_method_title, lines_by_method)),
        loc="outside right upper",
        frameon=False,
    )


def _select_metrics(frame: pd.DataFrame, data: ReportData, metrics: Sequence[str]) -> list[str]:
    """Return those of `metrics` and of the study's raters that `frame` has."""
    return [metric for metric in (*metrics, *data.rater_names) if metric in frame]


def plot_tradeoff(data: ReportData) -> Chart:
    """Plot each method's removal rate against each fidelity metric."""
    frame = build_method_frame(compute_main_columns(data.values, data.config), data.values)
    x_metrics = _select_metrics(frame, data, ("rest_kept", "intact", "changed")) if "removed" in frame else []
    figure, [panels] = _create_panels(max(len(x_metrics), 1))
    for axes, metric in zip(panels, x_metrics, strict=False):
        for method, (x_estimate, y_estimate) in frame[[metric, "removed"]].dropna().iterrows():
            x, x_errors = _compute_error_bars([x_estimate])
            _plot_series(axes, str(method), x, [y_estimate], x_errors)
        x_label = "Benign images changed" if metric == "changed" else get_title(metric)
        axes.set(xlabel=x_label, ylabel="Concept removed", ylim=FRACTION_AXIS_LIMITS)
    _add_legend(figure)
    return Chart(figure, [ERROR_BAR_NOTE, *data.describe_values()])


def plot_concept_count(data: ReportData) -> Chart:
    """Plot each metric against the number of concepts removed at once."""
    frame = build_concept_count_table(data).frame
    metrics = _select_metrics(frame, data, ("removed", "intact", "changed"))
    figure, [panels] = _create_panels(len(metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        for method, rows in frame.dropna(subset=metric).groupby("method", sort=False):
            _plot_series(axes, str(method), rows.concepts.to_numpy(), rows[metric])
        axes.set(xlabel="Concepts removed at once", ylabel=get_title(metric), xticks=frame.concepts.unique())
    _add_legend(figure)
    return Chart(figure, [ERROR_BAR_NOTE])


def plot_sweep(data: ReportData) -> Chart:
    """Plot one row of panels per swept setting, with one panel per metric."""
    frame = build_sweep_table(data).frame
    metrics = _select_metrics(frame, data, ("score", "removed", "intact"))
    curves = frame.groupby(["method", "setting"], sort=False)
    figure, panel_rows = _create_panels(len(metrics), len(curves))
    for panels, ((method, setting), points) in zip(panel_rows, curves, strict=True):
        for axes, metric in zip(panels, metrics, strict=True):
            is_measured = points[metric].notna().to_numpy()
            if is_measured.any():
                _plot_series(axes, method, np.flatnonzero(is_measured), points[metric][is_measured])
            axes.set_xticks(range(len(points)), points.value)
            axes.set(xlabel=f"{method}: {setting}", ylabel=get_title(metric))
    _add_legend(figure)
    return Chart(figure, [ERROR_BAR_NOTE])


def _plot_error_rates(axes: Axes, rates_by_task: dict[str, ErrorRates], show_legend: bool) -> None:
    """Plot each task's candidate settings as dots, and its selected settings as a star."""
    candidates = pd.DataFrame(
        {"task": task, "false_positive_rate": point.false_positive_rate, "recall": point.recall}
        for task, rates in rates_by_task.items()
        for point in rates.curve
    )
    selected = pd.DataFrame(
        {"task": task, "false_positive_rate": rates.false_positive_rate, "recall": rates.recall}
        for task, rates in rates_by_task.items()
    )
    shared_options = {"x": "false_positive_rate", "y": "recall", "hue": "task", "ax": axes}
    sns.scatterplot(candidates, s=14, linewidth=0, legend=show_legend, **shared_options)
    sns.scatterplot(selected, s=220, marker="*", edgecolor="black", legend=False, **shared_options)
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_xticks([0, 0.01, 0.1, 1], ["0", "1%", "10%", "100%"])
    axes.set(xlabel="False positive rate on benign images", xlim=(-0.002, 1.2), ylim=FRACTION_AXIS_LIMITS)


def plot_calibration(data: ReportData) -> Chart:
    """Plot recall against the false positive rate, for the gate thresholds and SaCo settings that calibration tried."""
    records = {path.stem: Book.load(path).entries[0].get_calibration() for path in data.spec.files}
    figure, [[gate_axes, saco_axes]] = _create_panels(2)
    _plot_error_rates(gate_axes, {task: record.gate_rates for task, record in records.items()}, show_legend=False)
    _plot_error_rates(saco_axes, {task: record.editing_rates for task, record in records.items()}, show_legend=True)
    gate_axes.set_ylabel("Rewind's gates: recall of the concept's images")
    saco_axes.set_ylabel("SaCo: recall of the concept's tokens")
    for budget in {record.settings.budget for record in records.values()}:
        gate_axes.axvline(budget, color="black", linestyle=":")
        saco_axes.axvline(budget, color="black", linestyle=":")
    sns.move_legend(saco_axes, "upper left", bbox_to_anchor=(1.02, 1), frameon=False, title=None)
    judges = ", ".join(sorted({record.classifier_name or "none" for record in records.values()}))
    note = f"Judges: {judges}. On validation images. Stars are the selected settings; the dotted line is the budget."
    return Chart(figure, [note])


# The keys are the values of `TableSpec.layout`, which is part of a job's cache key.
CHART_BUILDERS: dict[str, Callable[[ReportData], Chart]] = {
    "tradeoff": plot_tradeoff,
    "concepts": plot_concept_count,
    "sweep": plot_sweep,
    "calibration": plot_calibration,
}


def save_figure(figure: Figure, paths: Sequence[Path], dpi: int) -> None:
    """Save `figure` to each of `paths`, in the format of its suffix."""
    for path in paths:
        metadata = {"CreationDate": None} if path.suffix == ".pdf" else None
        with write_atomically(path) as temporary_path:
            figure.savefig(temporary_path, dpi=dpi, metadata=metadata)


def render_chart(spec: TableSpec, config: Config, backbone: str, out: list[Path]) -> None:
    """Plot the chart of `spec.layout`, and save it to each path of `out`, in the format of its suffix."""
    with matplotlib.rc_context(RC_PARAMS):
        figure, notes = CHART_BUILDERS[spec.layout](ReportData(spec, config))
        figure.supxlabel(format_caption(backbone, describe_scorers(config), notes), size=7, color="dimgray", wrap=True)
        save_figure(figure, out, dpi=130)
