"""Formats a table as CSV, Markdown, LaTeX and HTML, with user-supplied text escaped in each."""

import html
import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
from jinja2 import Environment, PackageLoader

from saco.core.files import write_text
from saco.report.captions import format_caption
from saco.report.display import Cell, Display, build_frame_display
from saco.report.latex import format_latex
from saco.scorers.statistics import Estimate

MARKDOWN_RULE = "———"  # Markdown has no rule between rows
TEMPLATES = Environment(loader=PackageLoader("saco.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True)


@dataclass
class Table:
    """A table and its caption.

    - `frame`: the cells, each of which may be an `Estimate`.
    - `notes`: the sentences of the caption, including the reasons for empty cells.
    - `displayed_columns`: the columns of the Markdown, LaTeX and HTML formats; None for all. The CSV has every column.
    - `display`: the content of those three formats, if it is not derived from `frame`.
    - `number`: its number in the paper.
    - `has_caption_columns`: whether the CSV repeats the backbone, the scorers and the notes in each row.
    """

    title: str
    frame: pd.DataFrame
    notes: list[str] = field(default_factory=list)
    displayed_columns: list[str] | None = None
    display: Display | None = None
    number: int | None = None
    has_caption_columns: bool = True

    def get_display(self) -> Display:
        columns = [name for name in self.displayed_columns or self.frame if name in self.frame]
        return self.display or build_frame_display(self.frame[columns], self.notes)

    def to_numeric_frame(self) -> pd.DataFrame:
        """Replace each estimate by its value, and append the columns NAME_low, NAME_high and NAME_n."""
        value_columns, detail_columns = {}, {}
        for name, column in self.frame.items():
            if not any(isinstance(cell, Estimate) for cell in column):
                value_columns[name] = column
                continue
            cells = [list(cell) if isinstance(cell, Estimate) else [] for cell in column]
            estimates = pd.DataFrame(cells, column.index, ["value", "low", "high", "n"])
            value_columns[name] = estimates.value.round(6)
            detail_columns[f"{name}_low"] = estimates.low.round(6)
            detail_columns[f"{name}_high"] = estimates.high.round(6)
            detail_columns[f"{name}_n"] = estimates.n.astype("Int64")
        return pd.DataFrame({**value_columns, **detail_columns})


def _escape_formula(cell: object) -> object:
    """Prefix text that a spreadsheet would evaluate as a formula with an apostrophe."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*|\[\]$~]|\b_|_\b)", r"\\\1", html.escape(text, quote=False))


def _format_markdown_cell(cell: Cell) -> str:
    text = f"**{_escape_markdown(cell.text)}**" if cell.is_best else _escape_markdown(cell.text)
    return text + _escape_markdown(f"{cell.suffix} {cell.detail}".rstrip())


def _format_markdown(display: Display, heading: str, caption: str) -> str:
    titles = [f"{column.group}: {column.heading}" if column.group else column.heading for column in display.columns]
    rows = [list(map(_escape_markdown, titles)), ["---"] * len(titles)]
    for index, group in enumerate(display.row_groups):
        if index:
            rows.append([MARKDOWN_RULE] * len(titles))
        rows += [list(map(_format_markdown_cell, row)) for row in group]
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([f"**{_escape_markdown(heading)}**", "", *lines, "", _escape_markdown(caption), ""])


def format_csv(frame: pd.DataFrame) -> str:
    return frame.astype(object).map(_escape_formula).rename(columns=_escape_formula).to_csv(index=False)


def write_table(table: Table, stem: Path, backbone: str, scorers: str) -> None:
    """Write `table` to `stem` with each of the suffixes .csv, .md, .tex and .html."""
    display = table.get_display()
    caption = format_caption(backbone, scorers, display.notes)
    heading = f"Table {table.number}: {table.title}" if table.number else table.title
    csv_frame = table.to_numeric_frame()
    if table.has_caption_columns:
        csv_frame = csv_frame.assign(backbone=backbone, scorers=scorers, note=" ".join(table.notes))
    texts_by_suffix = {
        "csv": format_csv(csv_frame),
        "md": _format_markdown(display, heading, caption),
        "tex": format_latex(display, table.title, caption, stem.name, table.number),
        "html": TEMPLATES.get_template("table.html").render(display=display, heading=heading, caption=caption),
    }
    for suffix, text in texts_by_suffix.items():
        write_text(stem.with_name(f"{stem.name}.{suffix}"), text)
