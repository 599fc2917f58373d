"""A job's request, which its worker reads, and its record, which is stored with the results."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from saco.core.files import write_text

Digests = dict[str, str]  # by file name


class JobRequest(BaseModel):
    """One job to run."""

    rule: str
    wildcards: dict[str, str]
    stage: str  # module:function
    arguments: dict[str, Any]
    results_dir: Path
    settings: dict[str, Any]  # the cache key
    external_digests: Digests  # of the user's files among the arguments, when the run was planned
    inputs: list[Path]
    outputs: list[Path]
    is_recorded: bool = True
    seed: int = 0  # of the global random generators
    expected_runtime: dict[str, str] = {}  # of the stored results that this job's outputs are compared with


class JobRecord(BaseModel):
    """One finished job. The field names are stored keys. The study's files are named relative to `results_dir`."""

    rule: str  # `rule` and `wildcards` may be those of an older release; a job is identified by its outputs
    wildcards: dict[str, str]
    settings: dict[str, Any]  # the cache key, with the stage's version; a digest replaces each external file
    outside: list[str]  # the digests of the external files, sorted
    inputs: Digests
    outputs: Digests
    also_read: Digests  # files that no rule can declare, such as the modules that a plug-in imports
    complete: bool  # if false, the next run repeats the job
    warnings: list[str]
    packages: dict[str, str]
    seconds: float
    peak_bytes: int
    runtime: dict[str, str] = {}  # see saco.study.execution.runtime; empty if the job loads no model, or is from 0.5.0
    hub_revisions: dict[str, str] = {}  # the commit of each hub repository
    gpu_name: str | None = None


@dataclass(frozen=True)
class RecordStore:
    """The records of a results directory. They are stored inside it, so a copy of it stays up to date."""

    results_dir: Path

    def get_relative_name(self, file: Path) -> str:
        return file.relative_to(self.results_dir).as_posix()

    def get_record_path(self, output: str) -> Path:
        return self.results_dir / "records" / f"{output}.json"

    def read(self, output: str) -> JobRecord | None:
        """Return the record of the job whose first output is `output`, or None if it is missing or corrupt."""
        try:
            return JobRecord.model_validate_json(self.get_record_path(output).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, record: JobRecord) -> None:
        first_output = next(iter(record.outputs))
        write_text(self.get_record_path(first_output), record.model_dump_json(indent=1))

    def list_recorded_outputs(self, directory: str = ".") -> Iterator[str]:
        """Yield the first output of each recorded job under `directory`, which is relative to `results_dir`."""
        root = self.results_dir / "records"
        for path in sorted((root / directory).rglob("[!.]*.json")):
            yield path.relative_to(root).with_suffix("").as_posix()

    def index_by_output(self) -> dict[str, JobRecord]:
        """Return every record, under the name of each of its outputs."""
        records = filter(None, map(self.read, self.list_recorded_outputs()))
        return {name: record for record in records for name in record.outputs}

    def read_upstream_records(self, outputs: Iterable[str]) -> dict[str, JobRecord]:
        """Return the records of `outputs` and of their transitive inputs, sorted by name."""
        records: dict[str, JobRecord] = {}
        pending_names = list(outputs)
        while pending_names:
            name = pending_names.pop()
            if name not in records and (record := self.read(name)):
                records[name] = record
                pending_names += record.inputs
        return dict(sorted(records.items()))
