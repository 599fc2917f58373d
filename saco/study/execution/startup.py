"""What the scheduling process does before a run's first job, and after its last."""

import os
import shutil
import subprocess
from collections.abc import Collection, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from snakemake.utils import available_cpu_count

from saco.core.digests import MISSING_DIGEST
from saco.core.errors import SacoError
from saco.study.config.study import Config
from saco.study.execution import pool
from saco.study.execution.archive import REPORT_DIRECTORIES, ReportArchive
from saco.study.execution.handover import CONFIG_FILE_NAME, write_handover
from saco.study.execution.records import JobRequest, RecordStore
from saco.study.execution.rule_reader import RuleReader, write_request
from saco.study.execution.runtime import COMPARISON_GROUPS, merge_runtimes, merge_runtimes_by_group
from saco.study.execution.staleness import StalenessChecker
from saco.study.planning.paths import INPUTS_DIRECTORY
from saco.study.planning.plan import Plan
from saco.study.stages.endpoints import require_endpoint

_held_locks = ExitStack()  # released when the process exits


def list_visible_gpus() -> list[str]:
    """Return identifiers that CUDA_VISIBLE_DEVICES accepts. Importing PyTorch for this would take seconds."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = (name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(","))
        return [name for name in names if name not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True)
    return query.stdout.split() if query.returncode == 0 else []


def get_concurrent_model_limit(config: Config) -> int:
    return max(len(list_visible_gpus()), 1) if config.models_at_once == "gpus" else config.models_at_once


def configure_workflow(workflow: Any) -> None:
    """Refuse a storage provider, and default to all cores. A default in our profile would override the user's."""
    if provider := workflow.storage_settings.default_storage_provider:
        raise SacoError(
            f"--default-storage-provider {provider} is not supported: jobs and their records need a shared file "
            "system. Set results_dir to a directory on one."
        )
    settings = workflow.resource_settings
    if settings.cores is None and settings.nodes is None:
        settings.cores = available_cpu_count()
        workflow.register_resource("_cores", settings.cores)


def _lock_results_directory(results_dir: Path) -> None:
    """Take a lock that, unlike Snakemake's, ends with its process. A killed run therefore needs no --unlock."""
    results_dir.mkdir(parents=True, exist_ok=True)
    try:
        _held_locks.enter_context(FileLock(results_dir / ".lock", timeout=0))
    except Timeout:
        raise SacoError(f"Another run is writing to {results_dir}. Wait for it, or set another results_dir.") from None


def _check_external_files(requests: Iterable[JobRequest]) -> None:
    for request in requests:
        for name, digest in request.external_digests.items():
            if digest == MISSING_DIGEST:
                raise SacoError(f"The file {name} is missing.")


def _check_remote_endpoints(plan: Plan, requests: Collection[JobRequest]) -> list[str]:
    """Probe the remote LLM and VLM if one of `requests` calls them. Return warnings."""
    endpoints = {
        parameter: endpoint
        for parameter, endpoint in (("llm", plan.config.llm), ("vlm", plan.config.vlm))
        if endpoint and endpoint.url and any(request.arguments.get(parameter) for request in requests)
    }
    for endpoint in endpoints.values():
        endpoint.get_api_key()  # report a missing key before any network request
    warnings = []
    for parameter, endpoint in endpoints.items():
        with_image = parameter == "vlm"
        if warning := require_endpoint(endpoint, plan.cache, with_image, location="the start of a run"):
            warnings.append(warning)
    return warnings


def _set_expected_runtimes(
    checker: StalenessChecker, scheduled: Mapping[str, JobRequest], retained: Iterable[JobRequest]
) -> list[str]:
    """Give each `scheduled` job the runtime of the `retained` results that it is compared with. Return warnings."""
    outputs = (request.outputs[0] for request in retained if request.outputs[0].exists())
    names = map(checker.records.get_relative_name, outputs)
    records = {name: checker.producers[name] for name in names if name in checker.producers}
    groups = {COMPARISON_GROUPS[request.rule] for request in scheduled.values() if request.rule in COMPARISON_GROUPS}
    runtimes = {group: runtime for group, runtime in merge_runtimes_by_group(records).items() if group in groups}
    for file, request in scheduled.items():
        if request.rule == "check":
            expected = merge_runtimes({f"the stored {group}": runtime for group, runtime in runtimes.items()})
        elif request.rule in COMPARISON_GROUPS:
            expected = runtimes.get(COMPARISON_GROUPS[request.rule], {})
        else:
            continue
        write_request(Path(file), request.model_copy(update={"expected_runtime": expected}))
    return [
        f"The stored {group} have no recorded device or precision, so they cannot be checked against this machine. "
        "If they were computed on other hardware, rerun with --forceall."
        for group, runtime in runtimes.items()
        if not runtime
    ]


def _delete_partial_files(plan: Plan) -> None:
    """Delete the temporary files that a killed run left."""
    pattern = ".*.partial*"
    # The report directory is not searched recursively, since it may contain the results of another, running study.
    partial_files = set(plan.report_directory.glob(pattern))
    directories = [plan.report_directory / name for name in (*REPORT_DIRECTORIES, INPUTS_DIRECTORY)]
    for directory in {plan.root, plan.report_root, plan.config.results_dir / "records", *directories}:
        partial_files.update(directory.rglob(pattern))
    for partial_file in partial_files:
        partial_file.unlink()


def _read_job_warnings(results_dir: Path, requests: Iterable[JobRequest]) -> list[str]:
    """Return the distinct warnings in the records of the finished jobs among `requests`."""
    records = RecordStore(results_dir)
    warnings: list[str] = []
    for request in requests:
        output = request.outputs[0]
        if request.is_recorded and output.exists() and (record := records.read(records.get_relative_name(output))):
            warnings += record.warnings
    return list(dict.fromkeys(warnings))


class RunHooks:
    """The `onstart`, `onsuccess` and `onerror` work of one run. Each method returns warnings for the user."""

    def __init__(self, workflow: Any, plan: Plan, reader: RuleReader) -> None:
        self._workflow = workflow
        self._plan = plan
        self._reader = reader

    def start_run(self, keep_workers: bool) -> list[str]:
        if self._workflow.touch:
            raise SacoError(
                "--touch is not supported: results are up to date by content, so it would label old numbers with new "
                "settings. To keep results whose settings have changed, use --rerun-triggers mtime."
            )
        plan, reader, dag = self._plan, self._reader, self._workflow.dag
        scheduled = reader.get_requests(dag.needrun_jobs())
        retained = reader.get_requests(job for job in dag.jobs if not dag.needrun(job))
        _lock_results_directory(plan.config.results_dir)
        _check_external_files(scheduled.values())
        warnings = _check_remote_endpoints(plan, scheduled.values())
        warnings += _set_expected_runtimes(reader.checker, scheduled, retained.values())
        _delete_partial_files(plan)
        self._archive = ReportArchive(plan, reader.find_producer_request, scheduled.values())
        warnings += self._archive.archive_before_run(reader.checker)
        config_files = {Path(file).resolve() for file in self._workflow.overwrite_configfiles}
        is_rerun = (plan.report_directory / CONFIG_FILE_NAME).resolve() in config_files
        write_handover(plan, reader.checker.producers, self._archive.keep_copy if is_rerun else None)
        if keep_workers:
            pool.start_server(list_visible_gpus() if plan.config.backbone.device in (None, "cuda") else [])
        return warnings

    def finish_run(self) -> list[str]:
        warnings = _read_job_warnings(self._plan.config.results_dir, self._reader.requests.values())
        checker = self._reader.create_checker()
        warnings += write_handover(self._plan, checker.producers)
        return warnings + self._archive.archive_after_run(checker)
