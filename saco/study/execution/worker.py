"""Runs one job: calls its stage with all output redirected to its log, and then writes its record."""

import logging
import os
import random
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import psutil
from pydantic import validate_call

from saco.core.digests import compute_digest
from saco.core.errors import SacoError
from saco.core.job_context import open_job_context
from saco.core.plugins import describe_error
from saco.study.execution.records import JobRecord, JobRequest, RecordStore
from saco.study.execution.runtime import COMPARISON_GROUPS, Runtime, merge_runtimes, merge_runtimes_by_group

PACKAGES = "saco torch transformers open_clip_torch nudenet torch-fidelity numpy scipy pandas snakemake".split()
CHANGED_DIGEST = "changed while it was read"  # equals no file's digest, so the job stays stale
MEMORY_SAMPLE_SECONDS = 0.5
logger = logging.getLogger("saco")


@cache
def _get_package_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        with suppress(PackageNotFoundError):  # a conda environment lacks SaCo and Snakemake
            versions[name] = version(name)
    return versions


@contextmanager
def _redirect_output(log_file: str) -> Iterator[None]:
    """Redirect the file descriptors of stdout and stderr, so that native code and subprocesses log too."""
    saved_descriptors = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with Path(log_file).open("w") as file:
        for descriptor in saved_descriptors:
            os.dup2(file.fileno(), descriptor)
    logging.basicConfig(format="%(asctime)s %(message)s", force=True)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor, saved_descriptor in saved_descriptors.items():
            os.dup2(saved_descriptor, descriptor)
            os.close(saved_descriptor)


class _MemoryMonitor(threading.Thread):
    """Samples the total resident memory of this process and its children until `stopped` is set."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stopped = threading.Event()
        self._peak_bytes = 0

    def measure_peak_bytes(self) -> int:
        with suppress(psutil.Error):
            processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
            self._peak_bytes = max(self._peak_bytes, sum(process.memory_info().rss for process in processes))
        return self._peak_bytes

    def run(self) -> None:
        while not self.stopped.wait(MEMORY_SAMPLE_SECONDS):
            self.measure_peak_bytes()


def seed_global_generators(seed: int) -> None:
    """Seed the generators that plug-ins use: Python's, and NumPy's and PyTorch's if imported. `seed` is below 2**32."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _check_external_files(request: JobRequest) -> None:
    for name, planned_digest in request.external_digests.items():
        if compute_digest(Path(name)) != planned_digest:
            raise SacoError(f"{name} has changed since this run began. Start the run again; finished jobs are kept.")


def _compute_digest_if_unchanged(path: Path, start_time: float) -> str:
    if path.exists() and path.stat().st_ctime > start_time:
        return CHANGED_DIGEST
    return compute_digest(path)


def _get_expected_runtimes(request: JobRequest, records: RecordStore) -> dict[str, Runtime]:
    """Return the runtimes that this machine must match, by label. Raise `SacoError` if the job's inputs conflict."""
    input_names = map(records.get_relative_name, request.inputs)
    input_records = {name: record for name in input_names if (record := records.read(name))}
    input_runtimes = merge_runtimes_by_group(input_records)
    group = COMPARISON_GROUPS.get(request.rule, "")
    return {"the stored results": request.expected_runtime, "this job's inputs": input_runtimes.get(group, {})}


def _resolve_runtime(request: JobRequest, expected_runtimes: Mapping[str, Runtime]) -> dict[str, Any]:
    """Return the record's fields for this machine. Raise `SacoError` if they conflict with `expected_runtimes`."""
    from saco.study.execution.hardware import resolve_on_this_machine  # imports PyTorch, which light jobs do not need

    resolved = resolve_on_this_machine(request.arguments)
    merge_runtimes({**expected_runtimes, "this machine": resolved.runtime})
    return resolved._asdict()


def _run_stage(request: JobRequest, thread_count: int, loads_models: bool, memory_monitor: _MemoryMonitor) -> None:
    start_time = time.time()
    records = RecordStore(request.results_dir)
    input_digests = {records.get_relative_name(path): compute_digest(path) for path in request.inputs}
    _check_external_files(request)
    stage_function = resolve_name(request.stage)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(thread_count)
    expected_runtimes = _get_expected_runtimes(request, records)
    if loads_models:
        _resolve_runtime(request, expected_runtimes)
    with open_job_context() as context:
        seed_global_generators(request.seed)
        validate_call(stage_function)(**request.arguments)
    # Resolve the runtime again, because the stage may have downloaded a model.
    runtime_fields = _resolve_runtime(request, expected_runtimes) if loads_models else {}
    _check_external_files(request)
    if not request.is_recorded:
        return
    record = JobRecord(
        rule=request.rule,
        wildcards=request.wildcards,
        settings=request.settings,
        outside=sorted(request.external_digests.values()),
        inputs=input_digests,
        outputs={records.get_relative_name(path): compute_digest(path) for path in request.outputs},
        also_read={str(path): _compute_digest_if_unchanged(path, start_time) for path in sorted(context.files_read)},
        complete=context.is_complete,
        warnings=context.warnings,
        packages=_get_package_versions(),
        seconds=round(time.time() - start_time, 2),
        peak_bytes=memory_monitor.measure_peak_bytes(),
        **runtime_fields,
    )
    records.write(record)


def execute_job(request_file: str, log_file: str, thread_count: int, loads_models: bool) -> str | None:
    """Run the job that `request_file` describes. Return an error message if it fails, and otherwise None."""
    memory_monitor = _MemoryMonitor()
    memory_monitor.start()
    with _redirect_output(log_file):
        try:
            logger.info("started %s", request_file)
            request = JobRequest.model_validate_json(Path(request_file).read_bytes())
            _run_stage(request, thread_count, loads_models, memory_monitor)
            logger.info("finished")
            return None
        except Exception as error:
            traceback.print_exc()
            return describe_error(error)
        finally:
            memory_monitor.stopped.set()
