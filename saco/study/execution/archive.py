"""Moves outdated reports to `outdated/<time>/` of the results directory."""

import shutil
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

from saco.core.digests import compute_digest
from saco.core.errors import SacoError
from saco.study.execution.records import JobRequest
from saco.study.execution.staleness import StalenessChecker
from saco.study.planning.paths import ARCHIVE_DIRECTORY, SUMMARY_DIRECTORIES, ResultPaths

REPORT_DIRECTORIES = ("tables", "figures")
INDEX_PAGE = "index.html"
SNAKEMAKE_REPORT = "report.html"  # embeds the tables and figures, and has no record


class ReportArchive:
    """Archives for one run. Reports are the tables, the figures, the page and the summaries that `saco export` reads.

    `find_request` returns the request of the job that writes a file under the current config. `scheduled` holds the
    requests of the jobs that will run.
    """

    def __init__(
        self, paths: ResultPaths, find_request: Callable[[Path], JobRequest | None], scheduled: Collection[JobRequest]
    ) -> None:
        self._root = paths.config.results_dir
        self._find_request = find_request
        self._page_directory = paths.report_directory
        self._report_directories = {paths.report_directory / name for name in REPORT_DIRECTORIES}
        self._report_directories |= {paths.report_root / name for name in SUMMARY_DIRECTORIES}
        self._scheduled_outputs = {path for request in scheduled if request.is_recorded for path in request.outputs}
        self._scheduled_inputs = {path for request in scheduled for path in request.inputs}
        self._directory = self._root / ARCHIVE_DIRECTORY / f"{datetime.now(UTC):%Y-%m-%dT%H-%M-%S.%f}"
        self._unedited_reports: list[Path] = []

    def _is_report(self, path: Path) -> bool:
        return path.parent in self._report_directories or path == self._page_directory / INDEX_PAGE

    def _get_destination(self, path: Path) -> Path:
        return self._directory / path.relative_to(self._root)

    def _find_outdated_reports(self, checker: StalenessChecker) -> set[Path]:
        @cache
        def is_current(name: str) -> bool:
            record = checker.producers.get(name)
            if record is None:
                return checker.is_valid_without_record(name)
            try:
                # By path, because the record may name a rule or wildcards of an older release.
                request = self._find_request(self._root / name)
            except (LookupError, SacoError):  # a rule matches the path, but the config has no such job
                return False
            if request is None or not checker.has_same_inputs(request, record):
                return False
            return all(map(is_current, record.inputs))

        reports = (name for name in checker.producers if self._is_report(self._root / name))
        return {self._root / name for name in reports if (self._root / name).exists() and not is_current(name)}

    def _move_reports(self, paths: set[Path]) -> None:
        if not paths:
            return
        for path in paths | {self._page_directory / SNAKEMAKE_REPORT}:
            if path.exists():
                self._get_destination(path).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, self._get_destination(path))

    def keep_copy(self, path: Path) -> None:
        """Archive a file that the run is about to overwrite."""
        self._get_destination(path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, self._get_destination(path))

    def _remove_empty_directories(self) -> None:
        for directory in [*sorted(self._directory.rglob("*"), reverse=True), self._directory, self._directory.parent]:
            if directory.is_dir() and not any(directory.iterdir()):
                directory.rmdir()

    def archive_before_run(self, checker: StalenessChecker) -> list[str]:
        """Move the outdated reports, and those that Snakemake would delete to rebuild them. Return warnings."""
        if not self._scheduled_outputs:
            return []
        replaced = {path for path in self._scheduled_outputs if self._is_report(path) and path.exists()}
        for path in replaced:
            name = checker.records.get_relative_name(path)
            if name in checker.producers and checker.producers[name].outputs[name] == compute_digest(path):
                self._unedited_reports.append(path)
        not_rebuilt = self._find_outdated_reports(checker) - self._scheduled_inputs - self._scheduled_outputs
        self._move_reports(replaced | not_rebuilt)
        if not not_rebuilt:
            return []
        return [f"Moved {len(not_rebuilt)} outdated report files that this run does not rebuild to {self._directory}."]

    def archive_after_run(self, checker: StalenessChecker) -> list[str]:
        """Delete unedited copies of rebuilt reports, and move reports whose inputs the run changed. Return warnings.

        `checker` must have been created after the last job.
        """
        if not self._scheduled_outputs:
            return []
        for path in self._unedited_reports:
            if path.exists():
                self._get_destination(path).unlink()
        self._move_reports(self._find_outdated_reports(checker) - self._scheduled_outputs)
        self._remove_empty_directories()
        file_count = sum(path.is_file() for path in self._directory.rglob("*"))
        if not file_count:
            return []
        return [
            f"{file_count} outdated or edited report files are kept in {self._directory}. "
            "A run without a target builds all reports of the current config."
        ]
