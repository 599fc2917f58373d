"""The registry of table layouts, the stage that writes a table, and the overlap and config tables."""

import json
from collections.abc import Callable
from pathlib import Path

import pandas as pd

from saco.report import leaderboard, paper_displays, paper_tables
from saco.report.claims import build_claims_table
from saco.report.display import Display
from saco.report.formats import Table, write_table
from saco.report.metric_table import build_benchmark_table
from saco.report.provenance import build_provenance_table
from saco.report.sources import ReportData
from saco.scorers.statistics import Estimate
from saco.study.config.study import Config
from saco.study.planning.label_sources import describe_scorers
from saco.study.planning.tables import TableSpec


def build_overlap_table(data: ReportData) -> Table:
    """Compare the token positions that a book selects with the ground-truth masks, per task and scale."""
    rows = pd.concat(pd.read_csv(path, dtype={"task": str}, keep_default_na=False) for path in data.spec.files)
    estimates = [Estimate(row.value, row.low, row.high, row.n) for row in rows.itertuples()]
    rows["estimate"] = pd.Series(estimates, rows.index, object)
    frame = rows.pivot(index=["task", "scale"], columns="metric", values="estimate").reset_index()
    note = (
        "Precision is the fraction of the selected positions that lie on the concept; "
        "recall is the fraction of the concept's positions that are selected."
    )
    return Table(data.spec.title, frame, [note])


def build_config_table(data: ReportData) -> Table:
    """List the resolved config as JSON, with one row per task, data set, method and other top-level key."""
    sections = data.config.model_dump(mode="json", exclude={"task_defaults"}, exclude_none=True)
    sections["methods"] = {
        name: method.model_dump(mode="json", exclude_defaults=True) for name, method in data.config.methods.items()
    }
    values_by_key: dict[str, object] = {}
    for key, section in sections.items():
        if key in ("tasks", "datasets", "methods"):
            values_by_key |= {f"{key}.{name}": value for name, value in section.items()}
        else:
            values_by_key[key] = section
    rows = [(key, json.dumps(value, ensure_ascii=False)) for key, value in values_by_key.items()]
    return Table(data.spec.title, pd.DataFrame(rows, columns=["key", "value"]))


# The keys are the values of `TableSpec.layout`, which is part of a job's cache key.
TABLE_BUILDERS: dict[str, Callable[[ReportData], Table]] = {
    "object_removal": paper_tables.build_object_removal_table,
    "quality": paper_tables.build_quality_table,
    "judges": paper_tables.build_judge_table,
    "detections": paper_tables.build_detection_table,
    "dual_prompts": paper_tables.build_dual_prompt_table,
    "method_settings": paper_tables.build_method_settings_table,
    "leaderboard": leaderboard.build_leaderboard,
    "task_results": leaderboard.build_task_table,
    "concepts": leaderboard.build_concept_count_table,
    "sweep": leaderboard.build_sweep_table,
    "cost": leaderboard.build_cost_table,
    "overlap": build_overlap_table,
    "provenance": build_provenance_table,
    "settings": build_config_table,
    "claims": build_claims_table,
    "metrics": build_benchmark_table,
}
# The layouts whose Markdown, LaTeX and HTML are the paper's, while the CSV has every data set and interval.
DISPLAY_BUILDERS: dict[str, Callable[[ReportData], Display]] = {
    "object_removal": paper_displays.build_object_removal_display,
    "quality": paper_displays.build_quality_display,
    "judges": paper_displays.build_judge_display,
    "detections": paper_displays.build_detection_display,
}


def make_table(spec: TableSpec, config: Config, backbone: str, out: list[Path]) -> None:
    """Build the table of `spec.layout`, and write it to `out`: one stem, with the suffix of each format."""
    data = ReportData(spec, config)
    table = TABLE_BUILDERS[spec.layout](data)
    table.number = spec.number
    if spec.layout in DISPLAY_BUILDERS:
        table.display = DISPLAY_BUILDERS[spec.layout](data)
    write_table(table, out[0].with_suffix(""), backbone, describe_scorers(config, spec.task))
