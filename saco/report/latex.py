"""Typesets a table for a two-column article, at 8 pt or more. A table that is too wide or too long is split."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from saco.report.display import Cell, Display

# In points, for LaTeX's article class with the option twocolumn.
COLUMN_WIDTH, TEXT_WIDTH = 229, 469
CELL_PADDING = 6
MAX_UNWRAPPED_WIDTH = 125  # of a text column
MAX_LINES_PER_FLOAT = 42
MAX_UNBROKEN_CHARACTERS = 16
# Upper bounds for Computer Modern at 8 or 9 pt, in units of the font size.
NARROW_CHARACTERS, NARROW_WIDTH = " .,:;'fijl[]-", 0.33
WIDE_CHARACTERS, WIDE_WIDTH = "mwMW%&@", 0.95
UPPERCASE_WIDTH, DEFAULT_WIDTH, BOLD_FACTOR = 0.79, 0.54, 1.15
_ESCAPES = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "<": r"\textless{}",
    ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "*": "{*}", "†": r"\dag{}", "\u2013": "--",
    "↑": r"$\uparrow$", "↓": r"$\downarrow$", "η": r"$\eta$", "λ": r"$\lambda$", "\u03b3": r"$\gamma$", "β": r"$\beta$",
    '"': r"\texttt{\char34}",
} | {symbol: "\\" + symbol for symbol in "&%$#_{}"}  # fmt: skip
# The file compiles on its own, and can also be \input into a paper, with or without booktabs and graphicx.
_PREAMBLE = (
    r"\ifcsname c@table\endcsname\def\sacoend{}\else\documentclass{article}\usepackage{booktabs}"
    r"\usepackage[margin=1in]{geometry}\def\sacoend{\end{document}}\begin{document}\setcounter{table}{%d}\fi"
)
# \sacofit shrinks a table only on a page that is narrower than that of a two-column article.
_FALLBACKS = (
    r"\ifdefined\toprule\else\let\toprule\hline\let\midrule\hline\let\bottomrule\hline\fi"
    r"\def\sacofit#1{\sbox0{#1}\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{#1}}\fi\fi\usebox0}"
)


def escape_latex(text: str) -> str:
    """Strip accents, escape special characters, and write any other non-ASCII character as its code point."""
    escaped = []
    for character in unicodedata.normalize("NFKD", text):
        if character in _ESCAPES or " " <= character <= "~":
            escaped.append(_ESCAPES.get(character, character))
        elif not unicodedata.combining(character):
            escaped.append(f"(U+{ord(character):04X})")
    # A lowered letter keeps the font size, which a subscript would reduce.
    return re.sub(r"\bACC\\_([to])\b", r"ACC\\raisebox{-.4ex}{\1}", "".join(escaped))


def _escape_wrapped(text: str) -> str:
    """Escape `text`, and allow line breaks inside its long words."""
    chunks = re.findall(rf"\s+|\S{{1,{MAX_UNBROKEN_CHARACTERS}}}", text)
    return "".join(
        escape_latex(chunk) + (r"\allowbreak{}" if len(chunk) == MAX_UNBROKEN_CHARACTERS else "") for chunk in chunks
    )


def _estimate_width(text: str, font_size: int) -> float:
    def get_character_width(character: str) -> float:
        if character in NARROW_CHARACTERS:
            return NARROW_WIDTH
        if character in WIDE_CHARACTERS:
            return WIDE_WIDTH
        if not character.isascii() and character not in _ESCAPES:
            return 8 * DEFAULT_WIDTH  # its code point
        return UPPERCASE_WIDTH if character.isupper() else DEFAULT_WIDTH

    return font_size * sum(map(get_character_width, text))


def _format_interval(cell: Cell) -> str:
    if cell.estimate is None or math.isnan(cell.estimate.low):
        return ""
    low, high = cell.estimate.low, cell.estimate.high
    decimals = 3 if 0 < high - low < 0.02 else 2
    return f"{low:z.{decimals}f}{' to ' if low < 0 else chr(0x2013)}{high:z.{decimals}f}"


def _format_counts(cells: Sequence[Cell]) -> str:
    counts = sorted({cell.estimate.n for cell in cells if cell.estimate})
    return "\u2013".join(map(str, sorted({*counts[:1], *counts[-1:]})))


def _stack_lines(lines: Sequence[str], position: str, alignment: str) -> str:
    if len(lines) == 1:
        return lines[0]
    return rf"\begin{{tabular}}[{position}]{{@{{}}{alignment}@{{}}}}" + r"\\".join(lines) + r"\end{tabular}"


@dataclass
class _Typesetter:
    """Lays out `display` at `font_size` points, in a float of `line_width` points."""

    display: Display
    font_size: int
    line_width: int

    def __post_init__(self) -> None:
        indices = range(len(self.display.columns))
        self.widths = [self._measure_column(index) for index in indices]
        self.wrapped_indices = [
            index
            for index in indices
            if self.widths[index] > MAX_UNWRAPPED_WIDTH and not self.display.columns[index].is_numeric
        ]
        self.natural_width = sum(self.widths) + CELL_PADDING * len(indices)
        wrapped_width = sum(self.widths[index] for index in self.wrapped_indices)
        available_width = self.line_width - (self.natural_width - wrapped_width)
        if available_width >= wrapped_width:
            self.wrapped_indices = []
        for index in self.wrapped_indices:
            self.widths[index] = max(available_width / len(self.wrapped_indices), MAX_UNWRAPPED_WIDTH)
        self._widen_for_headings()

    def _widen_for_headings(self) -> None:
        """Use the line's spare width to set headings on one line, starting with those that need the least."""
        spare_width = self.line_width - sum(self.widths) - CELL_PADDING * len(self.widths)
        shortfalls = [
            max(_estimate_width(column.heading, self.font_size) - width, 0)
            for column, width in zip(self.display.columns, self.widths, strict=True)
        ]
        for index in sorted(range(len(shortfalls)), key=shortfalls.__getitem__):
            if shortfalls[index] <= spare_width:
                self.widths[index] += shortfalls[index]
                spare_width -= shortfalls[index]

    def _measure_column(self, index: int) -> float:
        column, cells = self.display.columns[index], [row[index] for row in self.display.rows]
        texts = [*column.title.split(), *column.heading.rsplit(" ", 2)[-2:], _format_counts(cells)]
        texts += map(_format_interval, cells)
        widths = [_estimate_width(text, self.font_size) for text in texts]
        if column.group:
            span = sum(other.group == column.group for other in self.display.columns)
            widths.append(_estimate_width(column.group, self.font_size) / span)
        for cell in cells:
            factor = BOLD_FACTOR if cell.is_best else 1
            widths.append(factor * _estimate_width(cell.text + cell.suffix, self.font_size))
        return max(widths)

    def split_columns(self) -> list[list[int]]:
        """Return the column indices of each part that fits the line. Every part repeats the first column."""
        parts = [[0]]
        for index in range(1, len(self.widths)):
            width = sum(self.widths[other] + CELL_PADDING for other in (*parts[-1], index))
            if width > self.line_width + 0.5 and len(parts[-1]) > 1:
                parts.append([0])
            parts[-1].append(index)
        return parts

    def _wrap_heading(self, index: int) -> list[str]:
        lines: list[str] = []
        for word in self.display.columns[index].heading.split():
            if lines and _estimate_width(f"{lines[-1]} {word}", self.font_size) <= self.widths[index] + 0.01:
                lines[-1] += f" {word}"
            else:
                lines.append(word)
        return lines or [""]

    def _format_cell(self, index: int, cell: Cell) -> str:
        if index in self.wrapped_indices:
            width = self.widths[index] / self.line_width
            return rf"\parbox[t]{{{width:.3f}\linewidth}}{{\raggedright\strut {_escape_wrapped(cell.text)}\strut}}"
        text = rf"\textbf{{{escape_latex(cell.text)}}}" if cell.is_best else escape_latex(cell.text)
        lines = [text + escape_latex(cell.suffix), *filter(None, [escape_latex(_format_interval(cell))])]
        return _stack_lines(lines, "t", "l")

    def _count_lines(self, indices: Sequence[int], row: Sequence[Cell]) -> int:
        counts = [2 if _format_interval(row[index]) else 1 for index in indices]
        for index in set(indices).intersection(self.wrapped_indices):
            counts.append(math.ceil(1.1 * _estimate_width(row[index].text, self.font_size) / self.widths[index]))
        return max(counts)

    def _format_header(self, indices: Sequence[int]) -> list[str]:
        lines = []
        part = Display([self.display.columns[index] for index in indices], [], [])
        if spans := part.list_header_spans():
            cells = (rf"\multicolumn{{{count}}}{{l}}{{{escape_latex(title)}}}" for title, count in spans)
            lines.append(" & ".join(cells) + r" \\")
            for (title, count), end in zip(spans, accumulate(count for _, count in spans), strict=True):
                if title:
                    lines.append(rf"\cline{{{end - count + 1}-{end}}}")
        headings = (_stack_lines(list(map(escape_latex, self._wrap_heading(index))), "b", "l") for index in indices)
        return [*lines, " & ".join(headings) + r" \\"]

    def _format_body(self, indices: Sequence[int]) -> Iterator[tuple[str, int]]:
        """Yield each row's source with its number of printed lines. A last row gives n, if there are estimates."""
        row_groups = list(self.display.row_groups)
        counts = [Cell(_format_counts(cells)) for cells in zip(*self.display.rows, strict=True)]
        if any(cell.text for cell in counts):
            row_groups.append([[Cell("n"), *counts[1:]]])
        for group_index, rows in enumerate(row_groups):
            for row_index, row in enumerate(rows):
                rule = "\\midrule\n" if group_index and not row_index else ""
                source = " & ".join(self._format_cell(index, row[index]) for index in indices)
                yield rf"{rule}{source} \\", self._count_lines(indices, row)

    def format_tabulars(self, reserved_lines: int) -> Iterator[str]:
        """Yield each part of the table. None is so long that it leaves less than `reserved_lines` on its page."""
        for indices in self.split_columns():
            pages: list[list[str]] = [[]]
            line_count = 0
            for source, row_line_count in self._format_body(indices):
                if pages[-1] and line_count + row_line_count > MAX_LINES_PER_FLOAT - reserved_lines:
                    pages.append([])
                    line_count = 0
                pages[-1].append(source)
                line_count += row_line_count
            for rows in pages:
                begin = rf"\sacofit{{\begin{{tabular}}{{{'l' * len(indices)}}}"
                lines = [begin, r"\toprule", *self._format_header(indices), r"\midrule", *rows, r"\bottomrule"]
                yield "\n".join([*lines, r"\end{tabular}}"])


def _select_typesetter(display: Display) -> _Typesetter:
    narrow = _Typesetter(display, 9, COLUMN_WIDTH)
    if narrow.natural_width <= COLUMN_WIDTH:
        return narrow
    wide = _Typesetter(display, 9, TEXT_WIDTH)
    return wide if len(wide.split_columns()) == 1 else _Typesetter(display, 8, TEXT_WIDTH)


def format_latex(display: Display, title: str, footnote: str, label: str, number: int | None = None) -> str:
    """Return a file that compiles alone, as table `number`, and in a document, which numbers the table itself."""
    typesetter = _select_typesetter(display)
    size, line_width = typesetter.font_size, typesetter.line_width
    environment = "table" if line_width == COLUMN_WIDTH else "table*"
    footnote_lines = math.ceil(_estimate_width(footnote, size) / line_width)
    tabulars = list(typesetter.format_tabulars(min(footnote_lines, MAX_LINES_PER_FLOAT // 2)))
    lines = [_PREAMBLE % ((number or 1) - 1)]
    for index, tabular in enumerate(tabulars):
        lines.append(rf"\begin{{{environment}}}[tp]\centering")
        if index == 0:
            lines.append(rf"\caption{{{escape_latex(title)}.}}\label{{tab:{label}}}\smallskip")
        lines.append(rf"\fontsize{{{size}}}{{{size + 2}}}\selectfont\setlength\tabcolsep{{{CELL_PADDING // 2}pt}}")
        if index > 0:
            lines.append(rf"{escape_latex(title)}, continued.\par\smallskip")
        lines += [_FALLBACKS, tabular]
        if index == len(tabulars) - 1:
            lines.append(rf"\par\smallskip\parbox{{\linewidth}}{{\raggedright {_escape_wrapped(footnote)}}}")
        lines.append(rf"\end{{{environment}}}")
    return "\n".join([*lines, "\\sacoend\n"])
