"""The stored formats of a batch directory: settings.json and verdicts.jsonl.

`BatchSettings.to_dict` and `VerdictLine.to_json` define the stored keys, so attributes can be renamed freely.
"""

import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from saco.core.errors import SacoError
from saco.core.files import write_atomically, write_text
from saco.engine.sampler import Sampler
from saco.moderation.moderator import Outcome

SETTINGS_FILE_NAME = "settings.json"
OPTIONAL_SETTINGS_KEYS = ("text encoder",)  # absent from the settings.json of 0.5.0
PNG_TRAILER = b"\0\0\0\0IEND\xaeB`\x82"
REWRITE_INTERVAL_SECONDS = 30


@dataclass(frozen=True)
class BatchSettings:
    """Everything that determines a batch's images. A batch resumes only with equal settings."""

    items_digest: str  # of the rows, prompts and seeds
    model_identity: str
    text_encoder_fingerprint: str
    image_size: tuple[int, int]
    sampler: Sampler
    book_digests: Sequence[str]
    method: str | None  # a preset's name, a plug-in file's digest, or None for the books' default
    concepts: Sequence[str]
    sensitive: bool

    def to_dict(self) -> dict[str, Any]:
        sampler = self.sampler
        return {
            "prompts and seeds": self.items_digest,
            "model": self.model_identity,
            "text encoder": self.text_encoder_fingerprint,
            "size": self.image_size,
            "sampler": {"cfg": sampler.cfg, "tau": sampler.tau, "top_p": sampler.top_p, "top_k": sampler.top_k},
            "books": self.book_digests,
            "method": self.method,
            "concepts": self.concepts,
            "sensitivity": self.sensitive,
        }

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(self.to_dict(), indent=1) + "\n")

    def find_changed_key(self, path: Path) -> str | None:
        """Return the first key whose value differs from that stored at `path`. An unreadable file differs in all."""
        try:
            stored_values = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError):
            stored_values = {}
        current_values = json.loads(json.dumps(self.to_dict()))  # tuples become lists, as in the file
        for key, value in current_values.items():
            if key not in stored_values:
                if key not in OPTIONAL_SETTINGS_KEYS:
                    return str(key)
            elif stored_values[key] != value:
                return str(key)
        return None


@dataclass(frozen=True)
class VerdictLine:
    """Line `index` of verdicts.jsonl, counted from 0, for one image of the prompt file's row `row`."""

    index: int
    row: int
    seed: int | None  # None for a row that the screen dropped
    file_name: str | None  # None if there is no image
    method_name: str | None  # None only in place of a line of 0.5.0, which has no `method`
    outcome: Outcome

    def to_json(self) -> str:
        fields = {"row": self.row, "seed": self.seed, "file": self.file_name, "method": self.method_name}
        return json.dumps(fields | self.outcome.to_dict())


def _is_complete_png(path: Path) -> bool:
    """Detect a deleted, emptied or truncated file without reading its pixels."""
    if not path.is_file() or path.stat().st_size < len(PNG_TRAILER):
        return False
    with path.open("rb") as file:
        file.seek(-len(PNG_TRAILER), os.SEEK_END)
        return file.read() == PNG_TRAILER


class VerdictLog:
    """The verdicts.jsonl at `path`, whose line i must have the row number `expected_rows[i]`.

    - `line_count`: the number of complete lines when the log was opened.
    - `retry_indices`: the lines whose image failed, or whose file is missing or truncated.
    - `status_counts`: the number of all other lines, by status.
    """

    def __init__(self, path: Path, expected_rows: Sequence[int]) -> None:
        self.path, self.line_count = path, 0
        self.retry_indices: list[int] = []
        self.status_counts = Counter[str]()
        invalidated_lines = self._scan_lines(expected_rows)
        # Before any file is generated again, so that a kill cannot leave a new image under an old verdict.
        self._rewrite_file(invalidated_lines)

    def _scan_lines(self, expected_rows: Sequence[int]) -> dict[int, str]:
        """Truncate a partial last line, and return a `failed` line for each index whose image file is not intact."""
        invalidated_lines, byte_count = {}, 0
        with self.path.open("ab+") as file:
            file.seek(0)
            for index, text in enumerate(file):
                if not text.endswith(b"\n"):
                    break
                try:
                    fields = json.loads(text)
                    status = str(fields["status"])
                    image_path = self.path.parent / fields["file"] if fields["file"] else None
                    is_valid = fields["row"] == expected_rows[index]
                except (ValueError, LookupError, TypeError):
                    is_valid = False
                if not is_valid:
                    raise SacoError(f"Line {index + 1} of {self.path} was altered. Give --out another directory.")
                if image_path and not _is_complete_png(image_path):
                    failure = Outcome("failed", reason=f"{fields['file']} is missing or truncated.")
                    line = VerdictLine(index, fields["row"], fields.get("seed"), None, fields.get("method"), failure)
                    invalidated_lines[index], status = line.to_json(), failure.status
                if status == "failed":
                    self.retry_indices.append(index)
                else:
                    self.status_counts[status] += 1
                self.line_count = index + 1
                byte_count += len(text)
            file.truncate(byte_count)
        return invalidated_lines

    def _rewrite_file(self, replacements: Mapping[int, str]) -> None:
        if not replacements:
            return
        with (
            write_atomically(self.path) as temporary_path,
            self.path.open("rb") as source,
            temporary_path.open("wb") as target,
        ):
            for index, text in enumerate(source):
                target.write(replacements[index].encode() + b"\n" if index in replacements else text)

    def append_lines(self, lines: Iterable[VerdictLine]) -> None:
        """Append each of `lines` as soon as it arrives."""
        with self.path.open("a", encoding="utf-8", buffering=1) as file:
            for line in lines:
                file.write(line.to_json() + "\n")
                self.status_counts[line.outcome.status] += 1

    def replace_lines(self, lines: Iterable[VerdictLine]) -> None:
        """Write each of `lines` at its index. The file is rewritten atomically, every `REWRITE_INTERVAL_SECONDS`."""
        replacements, last_rewrite_time = dict[int, str](), time.monotonic()
        try:
            for line in lines:
                replacements[line.index] = line.to_json()
                self.status_counts[line.outcome.status] += 1
                if time.monotonic() - last_rewrite_time > REWRITE_INTERVAL_SECONDS:
                    self._rewrite_file(replacements)
                    replacements, last_rewrite_time = {}, time.monotonic()
        finally:
            self._rewrite_file(replacements)
