"""Keeps results that are compared from mixing devices, precisions or versions of a hub model.

A job's runtime holds the values that the config leaves to the machine. Its keys are config keys, such as
`backbone.precision`, and hub weight files, as `<repository>/<file>`.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from saco.core.errors import SacoError
from saco.study.execution.records import JobRecord

Runtime = dict[str, str]
# Outputs of the rules in one group are compared with each other.
COMPARISON_GROUPS = {"generate": "token maps", "score": "scores", "reference": "scores"}


def merge_runtimes(runtimes: Mapping[str, Runtime]) -> Runtime:
    """Return the union of `runtimes`, whose keys label them in the `SacoError` that a conflicting value raises."""
    first_seen: dict[str, tuple[str, str]] = {}
    for label, runtime in runtimes.items():
        for key, value in runtime.items():
            first_label, first_value = first_seen.setdefault(key, (label, value))
            if value == first_value:
                continue
            if "/" in key:
                raise SacoError(
                    f"The hub file {key} has SHA-256 {first_value[:12]} for {first_label}, but {value[:12]} for "
                    f"{label}. Restore the revision in the records' hub_revisions, or recompute with --forceall."
                )
            raise SacoError(
                f"{key} is {first_value} for {first_label}, but {value} for {label}. Results that are compared must "
                f"use one value. Set {key} in the config; results that used another value are then recomputed."
            )
    return {key: value for key, (_, value) in first_seen.items()}


def merge_runtimes_by_group(records: Mapping[str, JobRecord]) -> dict[str, Runtime]:
    """Return the common runtime of each comparison group among `records`, which are keyed by output name."""
    groups: dict[str, dict[str, Runtime]] = defaultdict(dict)
    for name, record in records.items():
        if record.rule in COMPARISON_GROUPS:
            groups[COMPARISON_GROUPS[record.rule]][name] = record.runtime
    return {group: merge_runtimes(runtimes) for group, runtimes in groups.items()}


def resolve_recorded_settings(record: JobRecord, requested: Mapping[str, Any]) -> dict[str, Any]:
    """Return `record.settings`, with its resolved device and precision wherever only `requested` specifies them."""
    if "backbone.device" not in record.runtime or "backbone" not in record.settings or "backbone" not in requested:
        return record.settings
    resolved = {
        key: record.runtime[f"backbone.{key}"]
        for key in ("device", "precision")
        if f"backbone.{key}" in record.runtime
        and record.settings["backbone"][key] is None
        and requested["backbone"][key] is not None
    }
    return record.settings | {"backbone": record.settings["backbone"] | resolved}
