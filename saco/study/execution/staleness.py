"""Decides by content, not by mtime, which results are up to date. Nothing here modifies the results directory."""

from functools import cache, cached_property
from pathlib import Path

from saco.core.digests import MISSING_DIGEST, compute_digest
from saco.study.execution.records import JobRecord, JobRequest, RecordStore
from saco.study.execution.runtime import resolve_recorded_settings

# Downloads and installations. A user may supply these files, so they are valid unless their record is stale.
USER_SUPPLIED_RULES = ("fetch", "reward_env")
USER_SUPPLIED_DIRECTORIES = ("data", "envs")


class StalenessChecker:
    """Compares requests with records, and caches what it reads.

    If `compare_settings` is false, only a changed file makes a result stale.
    """

    def __init__(self, results_dir: Path, compare_settings: bool) -> None:
        self.records = RecordStore(results_dir)
        self.get_digest = cache(compute_digest)
        self._root = results_dir
        self._compare_settings = compare_settings
        self._ordered_mtimes: dict[str, float] = {}

    @cached_property
    def producers(self) -> dict[str, JobRecord]:
        """The record of the job that wrote each file, by the file's name."""
        return self.records.index_by_output()

    def _get_input_digest(self, name: str) -> str:
        """Return the file's digest, or its recorded digest if it was deleted to save space."""
        digest = self.get_digest(self._root / name)
        if digest == MISSING_DIGEST and name in self.producers:
            return self.producers[name].outputs[name]
        return digest

    def has_same_inputs(self, request: JobRequest, record: JobRecord) -> bool:
        """Return whether `record` has the settings of `request`, and every file that it read is unchanged."""
        if self._compare_settings and resolve_recorded_settings(record, request.settings) != request.settings:
            return False
        return (
            record.outside == sorted(request.external_digests.values())
            and all(self._get_input_digest(name) == digest for name, digest in record.inputs.items())
            and all(self.get_digest(Path(name)) == digest for name, digest in record.also_read.items())
        )

    def _has_same_outputs(self, record: JobRecord, require_outputs: bool) -> bool:
        for name, recorded_digest in record.outputs.items():
            digest = self.get_digest(self._root / name)
            if digest != recorded_digest and (require_outputs or digest != MISSING_DIGEST):
                return False
        return True

    def is_valid_without_record(self, name: str) -> bool:
        return name.partition("/")[0] in USER_SUPPLIED_DIRECTORIES or not self._compare_settings

    def is_up_to_date(self, request: JobRequest, require_outputs: bool) -> bool:
        """Return whether the job would reproduce its outputs. A missing output counts only if `require_outputs`."""
        if not request.is_recorded:
            return True
        name = self.records.get_relative_name(request.outputs[0])
        record = self.producers.get(name)
        if record is None:
            return self.is_valid_without_record(name)
        if not (record.complete and self.has_same_inputs(request, record)):
            return False
        return request.rule in USER_SUPPLIED_RULES or self._has_same_outputs(record, require_outputs)

    def compute_ordered_mtime(self, name: str) -> float:
        """Return the latest mtime among the outputs of the job that wrote `name` and all files upstream of it.

        Unlike the real mtimes of a copied directory, these never make an output older than its inputs.
        """
        if name not in self._ordered_mtimes:
            record = self.producers.get(name)
            outputs = [self._root / output for output in (record.outputs if record else [name])]
            mtimes = [path.stat().st_mtime for path in outputs if path.exists()]
            mtimes += map(self.compute_ordered_mtime, record.inputs if record else ())
            self._ordered_mtimes[name] = max(mtimes, default=0)
        return self._ordered_mtimes[name]
