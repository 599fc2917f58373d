"""Readers of prompt files in JSON and JSON Lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError
from saco.prompts.records import (
    CODE_FENCE,
    MAX_PROMPTS,
    PROMPT_COLUMNS,
    TOO_MANY_PROMPTS,
    Record,
    Records,
    get_first_value,
    normalize_column,
    read_lines,
)

RECORD_LIST_KEYS = (*PROMPT_COLUMNS, "annotations", "data")
MAX_JSON_DEPTH = 64
TOO_DEEP = f"its JSON is nested more than {MAX_JSON_DEPTH} levels deep."
_PREFIX = re.compile(rb"(\xef\xbb\xbf)?(\s*```\w*)?")  # a BOM and an opening code fence


@dataclass
class _Container:
    """An array or object that the streaming parser has opened."""

    column: str = ""  # the key whose value it is, if it is an array
    item_count: int = 0
    last_key: str = ""


def _convert_to_record(value: Any) -> Record:
    if isinstance(value, dict):
        return {normalize_column(key): item for key, item in value.items()}
    return {"prompt": value} if isinstance(value, str) else {}


def read_json_lines(path: Path) -> Records:
    for line_number, line in enumerate(read_lines(path), start=1):
        if line.strip():
            try:
                value = json.loads(line)
            except (ValueError, RecursionError):
                raise SacoError(f"line {line_number} is not JSON.") from None
            yield line_number, _convert_to_record(value)


def _check_item_counts(path: Path) -> None:
    """Stream the file, and refuse more than `MAX_PROMPTS` items in one container, or in all lists of prompts."""
    import ijson

    containers = [_Container()]  # the open ones, outermost first
    listed_counts = Counter[str]()  # by prompt column
    with path.open("rb") as file, suppress(ijson.JSONError):  # json.loads reports a syntax error, with its line
        prefix = _PREFIX.match(file.read(1024))
        file.seek(prefix.end() if prefix else 0)
        for event, value in ijson.basic_parse(file, multiple_values=True):
            container = containers[-1]
            if event == "map_key":
                container.last_key = normalize_column(value)
            elif event in ("end_array", "end_map"):
                containers.pop()
            else:
                container.item_count += 1
                if container.column in PROMPT_COLUMNS:
                    listed_counts[container.column] += 1
                if max(container.item_count, listed_counts[container.column]) > MAX_PROMPTS:
                    raise SacoError(TOO_MANY_PROMPTS)
                if event in ("start_array", "start_map"):
                    containers.append(_Container(container.last_key if event == "start_array" else ""))
                if len(containers) > MAX_JSON_DEPTH:
                    raise SacoError(TOO_DEEP)


def _split_into_records(document: Any) -> Iterator[Record]:
    if not isinstance(document, dict):
        yield from map(_convert_to_record, document if isinstance(document, list) else [document])
        return
    fields = _convert_to_record(document)
    content = get_first_value(fields, RECORD_LIST_KEYS)
    if isinstance(content, list) and content and isinstance(content[0], dict):
        # An object around the records, such as COCO's. Its other fields apply to each record.
        shared_fields = {name: value for name, value in fields.items() if name not in RECORD_LIST_KEYS}
        yield from (shared_fields | dict(_convert_to_record(item)) for item in content)
    elif isinstance(prompts := get_first_value(fields, PROMPT_COLUMNS), dict):
        # One object per column, keyed by row, as pandas writes by default.
        for key in prompts:
            yield {name: value.get(key) if isinstance(value, dict) else value for name, value in fields.items()}
    elif prompts is not None:
        yield fields
    else:
        raise SacoError("its JSON must be a list of prompts or objects, or an object with the key 'prompts'.")


def read_json(path: Path) -> Records:
    """Read one JSON document, numbering its records from 1; or JSON Lines, which many tools also name .json."""
    _check_item_counts(path)
    try:
        document = json.loads(CODE_FENCE.sub("", path.read_text(encoding="utf-8-sig")))
    except json.JSONDecodeError as error:
        is_first_value_on_one_line = "\n" not in error.doc[: error.pos].strip()
        if error.msg == "Extra data" and error.colno == 1 and is_first_value_on_one_line:
            return read_json_lines(path)
        raise SacoError(f"line {error.lineno}, column {error.colno} is not JSON: {error.msg}.") from None
    except RecursionError:
        raise SacoError(TOO_DEEP) from None
    return enumerate(_split_into_records(document), start=1)
