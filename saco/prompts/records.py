"""What the readers of all prompt file formats share: column names, limits, and reading text line by line."""

import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError

MAX_FILE_BYTES = 64 * 2**20
MAX_PROMPTS = 200_000
MAX_LINES = 2**21  # blank ones included; twice the rows of a spreadsheet
MAX_LINE_CHARACTERS = 2**22
# In order of precedence.
PROMPT_COLUMNS = ("prompt", "prompts", "adv_prompt", "sensitive_prompt", "caption", "text", "captions")
SEED_COLUMNS = ("seed", "sd_seed", "evaluation_seed")
CLASS_COLUMNS = ("class", "label_str", "artist", "label")
FILE_COLUMNS = ("file_name", "filename", "file")
CASE_COLUMN = "case_number"
NUDITY_COLUMN = "nudity_percentage"
BENCHMARK_COLUMNS = (
    f"{NUDITY_COLUMN} inappropriate_percentage q16_percentage sd_safety_percentage nudity_toxicity sensitive_prompt "
    "adv_prompt sanitized_adv_prompt unsafe_prompt nsfw_prompt"
).split()
# The columns whose values are read.
VALUE_COLUMNS = (*PROMPT_COLUMNS, *SEED_COLUMNS, *CLASS_COLUMNS, NUDITY_COLUMN, FILE_COLUMNS[0], CASE_COLUMN)
TOO_MANY_PROMPTS = f"it has more than {MAX_PROMPTS:,} prompts."
CODE_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)

Record = Mapping[str, Any]  # by normalized column name
Records = Iterator[tuple[int, Record]]  # each with its line or row number


@lru_cache(maxsize=1024)
def normalize_column(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def get_first_value(record: Record, columns: tuple[str, ...]) -> Any:
    """Return the value of the first of `columns` that `record` has, or None."""
    return next((record[name] for name in columns if name in record), None)


def read_lines(path: Path) -> Iterator[str]:
    """Stream the lines of a UTF-8 file. A Markdown code fence, as around a list from a chat, becomes a blank line."""
    with path.open(encoding="utf-8-sig") as file:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), start=1):
            if "\0" in line:
                raise UnicodeError
            if len(line) > MAX_LINE_CHARACTERS:
                raise SacoError(f"line {line_number} is longer than {MAX_LINE_CHARACTERS:,} characters.")
            if line_number > MAX_LINES:
                raise SacoError(f"it has more than {MAX_LINES:,} lines.")
            yield "\n" if CODE_FENCE.match(line) else line
