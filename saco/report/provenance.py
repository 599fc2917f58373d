"""The provenance table: the package versions, input digests and dropped prompts in a study's job records."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from saco.core.digests import MISSING_DIGEST, compute_digest, hash_text
from saco.core.job_context import get_job_context
from saco.prompts.sets import format_row_count
from saco.report.captions import SCREEN_NOTE
from saco.report.formats import Table
from saco.report.sources import ReportData
from saco.study.evaluation.score_files import load_scores
from saco.study.execution.records import JobRecord, RecordStore

Row = tuple[str, str]  # the table's item and value
LISTED_RULES = ("fetch", "prompt_set", "book_prompts", "collect", "calibrate", "erase", "summarise")
DIGEST_LENGTH = 16  # hexadecimal digits


def _list_package_versions(records: Mapping[str, JobRecord]) -> list[Row]:
    versions_by_package = defaultdict(set)
    for record in records.values():
        for package, version in record.packages.items():
            versions_by_package[package].add(version)
    return [(f"version of {package}", ", ".join(sorted(versions))) for package, versions in versions_by_package.items()]


def _list_undeclared_input_digests(records: Mapping[str, JobRecord], image_directories: Collection[Path]) -> list[Row]:
    """List the files that jobs read without a rule naming them. All images share one row, without their names."""
    digests = {Path(name): digest for record in records.values() for name, digest in record.also_read.items()}
    rows, photograph_digests = [], []
    for path, digest in digests.items():
        if digest == MISSING_DIGEST:
            continue
        if path.suffix == ".jpg" or any(map(path.is_relative_to, image_directories)):
            photograph_digests.append(digest)
        else:
            rows.append((path.name, digest))
    rows.sort()
    if photograph_digests:
        rows.append(
            (
                f"{len(photograph_digests)} {'files' if image_directories else 'photographs'}",
                hash_text(" ".join(sorted(photograph_digests))),
            )
        )
    return rows


def _list_digests(data: ReportData, records: Mapping[str, JobRecord]) -> list[Row]:
    digests = [(label, compute_digest(path)) for label, path in data.spec.outside]
    digests += _list_undeclared_input_digests(records, data.config.list_image_directories())
    digests += [(name, record.outputs[name]) for name, record in records.items() if record.rule in LISTED_RULES]
    return [(f"digest of {name}", digest[:DIGEST_LENGTH]) for name, digest in digests]


def _list_dropped_prompts(path: Path, prompt_set: Mapping[str, Any]) -> Iterator[Row]:
    """Yield a row for each reason that dropped prompts. A sensitive set lists its first reason even with none."""
    for index, (reason, row_numbers) in enumerate(prompt_set.get("dropped", {}).items()):
        if row_numbers or (prompt_set["sensitive"] and index == 0):
            yield f"prompts dropped from {path.parent.name}/{path.stem} ({reason})", format_row_count(row_numbers)


def build_provenance_table(data: ReportData) -> Table:
    spec, store = data.spec, RecordStore(data.config.results_dir)
    score_path, *prompt_paths = spec.files
    records = store.read_upstream_records(map(store.get_relative_name, [*spec.summaries, *spec.files]))
    get_job_context().files_read.update(map(store.get_record_path, records))
    dropped_rows, has_sensitive_set = list[Row](), False
    for path in prompt_paths:
        prompt_set = json.loads(path.read_bytes())
        dropped_rows += _list_dropped_prompts(path, prompt_set)
        has_sensitive_set = has_sensitive_set or prompt_set["sensitive"]
    rows = [
        ("model (name@fingerprint)", load_scores([score_path]).attrs["model"]),
        *_list_package_versions(records),
        *(dropped_rows or [("prompts dropped", "0")]),
        *_list_digests(data, records),
    ]
    notes = ["A digest is a prefix of the SHA-256 hash of a file's content."]
    if has_sensitive_set:
        notes.append(SCREEN_NOTE)
    return Table(spec.title, pd.DataFrame(rows, columns=["item", "value"]), notes)
