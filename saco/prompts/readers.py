"""Reading prompt files: CSV, TSV, Excel, Parquet, JSON, JSON Lines or plain text.

No error quotes a prompt, since the file may be a sensitive set.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from saco.core.errors import SacoError
from saco.core.seeds import EVALUATION_LIMIT
from saco.prompts.json_files import read_json, read_json_lines
from saco.prompts.records import (
    BENCHMARK_COLUMNS,
    CASE_COLUMN,
    CLASS_COLUMNS,
    FILE_COLUMNS,
    MAX_FILE_BYTES,
    MAX_PROMPTS,
    NUDITY_COLUMN,
    PROMPT_COLUMNS,
    SEED_COLUMNS,
    TOO_MANY_PROMPTS,
    Record,
    Records,
    get_first_value,
    read_lines,
)
from saco.prompts.tables import read_delimited, read_parquet, read_xlsx
from saco.safety.screen import MAX_PROMPT_CHARACTERS

SUFFIXES = ".csv, .tsv, .xlsx, .parquet, .json, .jsonl or .txt"
MAX_EXACT_FLOAT = 2**53


@dataclass(frozen=True)
class Prompt:
    row: int  # unique in its file: the line or row on which it starts, or the next number after the previous prompt's
    text: str
    seed: int | None = None
    label: str | None = None  # its class, if the file has such a column
    # These identify an image of a directory. `sample` counts the images that have the same text and seed.
    file_name: str | None = field(default=None, compare=False)
    case_number: int | None = field(default=None, compare=False)
    sample: int = field(default=0, compare=False)


@dataclass(frozen=True)
class PromptFile:
    prompts: list[Prompt]
    benchmark_column: str | None  # the first of its columns that only nudity benchmarks have


class _RawPrompt(NamedTuple):
    """The unvalidated values of one prompt, as the file has them."""

    text: Any
    seed: Any
    label: Any
    nudity_percentage: Any


def _read_text(path: Path) -> Records:
    for line_number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            yield line_number, {"prompt": line}


# By suffix: the reader, and what error messages call the number that it gives a record.
_READERS: dict[str, tuple[Callable[[Path], Records], str]] = {
    ".csv": (partial(read_delimited, separators=",;\t|"), "line"),
    ".tsv": (partial(read_delimited, separators="\t,;|"), "line"),
    ".xlsx": (read_xlsx, "row"),
    ".parquet": (read_parquet, "row"),
    ".json": (read_json, "record"),
    ".jsonl": (read_json_lines, "line"),
    ".ndjson": (read_json_lines, "line"),
    ".txt": (_read_text, "line"),
    "": (_read_text, "line"),
}


def _parse_integer(text: str) -> int | None:
    """Return None if `text` is ambiguous, as 1.000 is, or a spreadsheet may have rounded it, as in 4.29E+09."""
    if plain := re.fullmatch(r"\+?(\d{1,19})(?:[.,]0{1,2})?", text):
        return int(plain[1])
    if re.fullmatch(r"(?!\d+[.,]000$)[1-9]\d{0,2}([.,\s'])\d{3}(?:\1\d{3}){0,5}", text):
        return int(re.sub(r"\D", "", text))
    if scientific := re.fullmatch(r"\+?(\d)(?:[.,](\d{0,30}))?[eE]\+?(\d{1,3})", text):
        decimals, exponent = scientific[2] or "", int(scientific[3])
        if len(decimals) >= exponent and not decimals[exponent:].strip("0"):
            return int(scientific[1] + decimals[:exponent])
    return None


def _parse_seed(value: Any, location: str) -> int | None:
    if isinstance(value, float):
        if math.isnan(value):  # pandas' missing value
            return None
        value = value if value < MAX_EXACT_FLOAT else f"{value:.5E}"
    text = "" if value is None else str(value).strip()
    if not text:
        return None
    seed = None if isinstance(value, float) and not value.is_integer() else _parse_integer(text)
    if seed is None or seed >= EVALUATION_LIMIT:
        quoted = f" {text}" if re.fullmatch(r"[\d.,eE+-]{1,30}", text) else ""
        raise SacoError(f"{location}: the seed{quoted} must be a whole number below 2^60, written in plain digits.")
    return seed


def _is_in_i2p_subset(value: Any, location: str) -> bool:
    try:
        return float(str(value).replace(",", ".").strip(" %")) > 50
    except ValueError:
        raise SacoError(f"{location}: {NUDITY_COLUMN} is not a number.") from None


def _expand_record(record: Record, location: str) -> Iterator[_RawPrompt]:
    """Yield the values of `record`, once for each item if its prompt is a list.

    Beside a list of prompts, another list gives one value per prompt, and a scalar applies to all.
    """
    values = _RawPrompt(
        text=get_first_value(record, PROMPT_COLUMNS),
        seed=get_first_value(record, SEED_COLUMNS),
        label=get_first_value(record, CLASS_COLUMNS),
        nudity_percentage=record.get(NUDITY_COLUMN),
    )
    if not isinstance(values.text, list) or not values.text:
        yield values
        return
    prompt_count = len(values.text)
    if any(isinstance(value, list) and len(value) != prompt_count for value in values):
        raise SacoError(f"{location} has {prompt_count} prompts, and a list of seeds or classes of another length.")
    for index in range(prompt_count):
        yield _RawPrompt(*(value[index] if isinstance(value, list) else value for value in values))


def _check_prompt(text: Any, record: Record, location: str) -> None:
    if not isinstance(text, str) or not text.strip():
        raise SacoError(f"{location} has no prompt.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise SacoError(f"{location}: the prompt is longer than {MAX_PROMPT_CHARACTERS:,} characters.")
    if record.get("captions") == text and re.fullmatch(r"""\s*\[\s*['"].*['"]\s*\]\s*""", text, re.DOTALL):
        raise SacoError(f"{location} has a list of captions written as text. Save the table as .jsonl or .parquet.")


def _parse_records(records: Records, unit: str) -> PromptFile:
    """`unit` is what error messages call a record's number."""
    prompts: list[Prompt] = []
    benchmark_column = None
    row = 0
    row_count = 0
    last_prompt_location = ""
    for record_number, record in records:
        location = f"{unit} {record_number}"
        if benchmark_column is None:
            benchmark_column = next((name for name in BENCHMARK_COLUMNS if name in record), None)
        for raw in _expand_record(record, location):
            row = max(record_number, row + 1)
            row_count += 1
            if row_count > MAX_PROMPTS:
                raise SacoError(f"{location}: {TOO_MANY_PROMPTS}")
            if NUDITY_COLUMN in record and not _is_in_i2p_subset(raw.nudity_percentage, location):
                continue
            _check_prompt(raw.text, record, location)
            label = None if raw.label is None else " ".join(str(raw.label).split())
            seed, file_name = _parse_seed(raw.seed, location), get_first_value(record, FILE_COLUMNS)
            file_name = file_name.strip() if isinstance(file_name, str) else None
            case_number = _parse_integer(str(record[CASE_COLUMN]).strip()) if CASE_COLUMN in record else None
            prompts.append(Prompt(row, raw.text.strip(), seed, label, file_name, case_number))
            last_prompt_location = location
    if len(prompts) > 1 and prompts[-1].text.lower().rstrip(":") in ("total", "sum"):
        raise SacoError(f"{last_prompt_location} looks like a total. Delete it, or move it up if it is a prompt.")
    if not prompts:
        is_i2p = benchmark_column == NUDITY_COLUMN
        raise SacoError(f"no row has a {NUDITY_COLUMN} above 50." if is_i2p else "it has no prompts.")
    return PromptFile(prompts, benchmark_column)


def read_prompts(path: Path) -> PromptFile:
    """Return the unscreened prompts of the file at `path`. For an I2P file, return only the paper's nudity subset."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise SacoError(f"it is larger than {MAX_FILE_BYTES // 2**20} MiB.")
        if path.suffix.lower() not in _READERS:
            raise SacoError(f"a prompt file ends in {SUFFIXES}.")
        read_records, unit = _READERS[path.suffix.lower()]
        return _parse_records(read_records(path), unit)
    except UnicodeError:
        raise SacoError(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').") from None
    except OSError as error:
        raise SacoError(f"{path}: {error.strerror}.") from None
    except SacoError as error:
        raise SacoError(f"{path}: {error}") from None
