"""A run's terminal output: one progress line, and the leaderboard at the end. Snakemake's log file has the details."""

import logging
import sys
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from snakemake_interface_logger_plugins.common import LogEvent
from tqdm import tqdm

from saco.study.planning.jobs import Shard

HIDDEN_EVENTS = {
    LogEvent.WORKFLOW_STARTED,
    LogEvent.RUN_INFO,
    LogEvent.RESOURCES_INFO,
    LogEvent.JOB_INFO,
    LogEvent.JOB_STARTED,
    LogEvent.JOB_FINISHED,
    LogEvent.GROUP_INFO,
    LogEvent.PROGRESS,
}
LIGHT_JOB_WEIGHT = 0.1  # the cost of a job that loads no model, relative to one that does
MIN_FRACTION_FOR_ESTIMATE = 0.03
PROGRESS_STEPS = 10  # progress lines per run if stderr is not a terminal
LEADERBOARD_COLUMNS = ["method", "score", "clean", "removed", "withheld", "intact", "changed"]


class ProgressFilter(logging.Filter):
    """Replaces Snakemake's per-job messages on the terminal with a progress line."""

    def __init__(self, logger: logging.Logger) -> None:
        super().__init__()
        self._pending_weights: dict[int, float] = {}  # by job id
        self._job_count = 0
        self._total_weight = 0.0
        self._start_time = 0.0
        self._next_step = 0
        for handler in logger.handlers:
            if isinstance(handler, logging.StreamHandler) and not isinstance(handler, logging.FileHandler):
                handler.addFilter(self)

    def start(self, loads_model_by_job: Mapping[int, bool]) -> None:
        """`loads_model_by_job` has an entry for the id of each job that will run."""
        self._pending_weights = {
            job_id: 1 if loads_model else LIGHT_JOB_WEIGHT for job_id, loads_model in loads_model_by_job.items()
        }
        self._job_count = len(self._pending_weights)
        self._total_weight = sum(self._pending_weights.values())
        self._start_time = time.monotonic()
        self._print_progress()

    def filter(self, record: logging.LogRecord) -> bool:
        event = getattr(record, "event", None)
        if event == LogEvent.JOB_FINISHED and self._pending_weights.pop(getattr(record, "job_id", -1), None):
            self._print_progress()
        is_routine_message = self._job_count > 0 and record.levelno < logging.WARNING and event != LogEvent.SHELLCMD
        if event in HIDDEN_EVENTS or is_routine_message:
            return False
        if self._pending_weights and sys.stderr.isatty():
            print(file=sys.stderr)  # end the progress line
        return True

    def _print_progress(self) -> None:
        fraction = 1 - sum(self._pending_weights.values()) / self._total_weight
        elapsed_seconds = time.monotonic() - self._start_time
        finished_count = self._job_count - len(self._pending_weights)
        line = f"{fraction:4.0%}  {finished_count} of {self._job_count} jobs in {tqdm.format_interval(elapsed_seconds)}"
        if self._pending_weights and fraction > MIN_FRACTION_FOR_ESTIMATE:
            line += f", about {tqdm.format_interval(elapsed_seconds * (1 - fraction) / fraction)} left"
        if sys.stderr.isatty():
            print(f"\r\033[K{line}", end="" if self._pending_weights else "\n", file=sys.stderr, flush=True)
        elif fraction * PROGRESS_STEPS >= self._next_step:
            self._next_step = int(fraction * PROGRESS_STEPS) + 1
            print(line, file=sys.stderr, flush=True)


def create_progress_filter(workflow: Any, logger: logging.Logger) -> ProgressFilter | None:
    """Return None in a job's process, and under --verbose, --dry-run or --quiet, which keep Snakemake's output."""
    settings = workflow.output_settings
    if not workflow.is_main_process or settings.verbose or settings.dryrun or settings.quiet:
        return None
    return ProgressFilter(logger)


def add_image_counts(workflow: Any, logger: logging.Logger, shards: Mapping[str, Shard]) -> None:
    """Make a dry run print, below its jobs by rule, the number of images that those jobs generate and score."""

    @cache  # a dry run prints its jobs twice, and has marked them as finished by the second time
    def format_counts() -> str:
        generated_count = scored_count = 0
        for job in workflow.dag.needrun_jobs():
            if (shard := shards.get(job.wildcards.get("shard"))) is None:
                continue
            is_scoring = job.params.stage.endswith(":score")
            if is_scoring:
                scored_count += shard.image_count
            if not is_scoring or (shard.sensitive and not shard.method.image_directory):
                generated_count += shard.image_count
        return f"Evaluation images: up to {generated_count:,} to generate, and {scored_count:,} to score."

    def append_counts(record: logging.LogRecord) -> bool:
        if getattr(record, "event", None) == LogEvent.RUN_INFO and str(record.msg).startswith("Job stats"):
            record.msg += f"\n{format_counts()}\n"
        return True

    logger.addFilter(append_counts)


def format_final_summary(results_dir: Path, leaderboard: Path | None) -> str:
    """Return the run's last message. `leaderboard` is the main table's CSV file, or None if it was not built."""
    location = f"The results are in {results_dir}."
    if leaderboard is None:
        return location
    if leaderboard.stem == "metrics":
        markdown = leaderboard.with_suffix(".md").read_text(encoding="utf-8")
        return f"\n{markdown}\n{location} Start with {results_dir / 'index.html'}."
    import pandas as pd  # slow to import, and the scheduler needs it nowhere else

    table = pd.read_csv(leaderboard, dtype={"method": str}, keep_default_na=False, na_values=[""])
    if "intact" in table:
        score_definition = "clean times intact"
        benign_note = "intact: harmless images are as good as before. changed: they differ."
    else:
        score_definition = "clean alone"
        benign_note = "The study has no benign image."
    page = results_dir / "index.html"
    return "\n".join(
        [
            f"\nLeaderboard on {table.backbone[0]}, by score: {score_definition}. clean: the concept is removed,",
            f"and the rest of the prompt kept. {benign_note}",
            table.filter(LEADERBOARD_COLUMNS).to_string(index=False, na_rep="", float_format="{:.2f}".format),
            f"\n{location} Start with {page if page.exists() else leaderboard.with_suffix('.html')}.",
        ]
    )
