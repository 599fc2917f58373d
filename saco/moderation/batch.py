"""Generates a whole prompt file into a directory. An interrupted run resumes where it stopped."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from filelock import FileLock, Timeout
from tqdm import tqdm

from saco.core.batches import create_progress_bar
from saco.core.errors import SacoError
from saco.core.files import write_atomically
from saco.engine.generation import Generation
from saco.engine.request import GenerationRequest
from saco.moderation.batch_files import SETTINGS_FILE_NAME, BatchSettings, VerdictLine, VerdictLog
from saco.moderation.moderator import CHECK_THREAD_COUNT, Moderator, Outcome
from saco.prompts.image_directories import VERDICTS_FILE_NAME
from saco.prompts.sets import ScreenedPrompts, assign_seeds

LOCK_FILE_NAME = ".lock"
MAX_CONSECUTIVE_FAILED_ROWS = 8


@dataclass(frozen=True, slots=True)
class BatchItem:
    """One image of one row of the prompt file. A row that the screen dropped has no `prompt`."""

    row: int
    prompt: str | None = None
    seed: int = 0

    @property
    def file_name(self) -> str:
        return f"{self.row:06}-{self.seed}.png"


class PromptBatch:
    """The images to generate for `screened`: `images_per_prompt` for each row, in the order of the rows."""

    def __init__(self, screened: ScreenedPrompts, images_per_prompt: int, first_seed: int) -> None:
        self.screened = screened
        seeded_prompts = assign_seeds(screened.prompts, images_per_prompt, first_seed)
        self.items = [BatchItem(prompt.row, prompt.text, seed) for prompt, seed in seeded_prompts]
        self.items += [BatchItem(row) for row in screened.dropped_rows for _ in range(images_per_prompt)]
        self.items.sort(key=lambda item: item.row)

    def compute_digest(self) -> str:
        """Hash every item. The result is stored in settings.json, so its computation must not change."""
        digest = hashlib.sha256()
        for item in self.items:
            digest.update(json.dumps([item.row, item.prompt, item.seed]).encode())
        return digest.hexdigest()

    def create_requests(self, start: int, stop: int, force_sensitive: bool) -> list[GenerationRequest | Outcome]:
        """Return a request or a refusal for each of `items[start:stop]`. Each distinct prompt is screened once."""
        sensitive = self.screened.sensitive or force_sensitive
        requests: list[GenerationRequest | Outcome] = []
        requests_by_prompt: dict[str, GenerationRequest] = {}
        for item in self.items[start:stop]:
            if item.prompt is None:
                requests.append(Outcome("refused", reason=f"Left out: {self.screened.drop_reason}."))
                continue
            try:
                if item.prompt not in requests_by_prompt:
                    requests_by_prompt[item.prompt] = GenerationRequest(item.prompt, item.seed, sensitive)
                requests.append(requests_by_prompt[item.prompt].with_seed(item.seed))
            except SacoError as error:
                requests.append(Outcome("refused", reason=str(error)))
        return requests


def _check_resumable(directory: Path, batch: PromptBatch, settings: BatchSettings) -> None:
    """Raise `SacoError` if `directory` holds the results of a different batch."""
    settings_path = directory / SETTINGS_FILE_NAME
    if settings_path.exists():
        if changed_key := settings.find_changed_key(settings_path):
            raise SacoError(f"{directory} holds a run that differs in its {changed_key}. Give --out another directory.")
    elif (directory / VERDICTS_FILE_NAME).exists() or any(
        (directory / item.file_name).exists() for item in batch.items
    ):
        raise SacoError(f"{directory} has results, but no {SETTINGS_FILE_NAME}. Give --out another directory.")


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(directory / LOCK_FILE_NAME, timeout=0):
            yield
    except Timeout:
        raise SacoError(f"Another run is writing to {directory}.") from None


def _stop_after_failures(lines: Iterator[VerdictLine]) -> Iterator[VerdictLine]:
    """Yield `lines`, and raise `SacoError` once every image of `MAX_CONSECUTIVE_FAILED_ROWS` adjacent rows failed."""
    failed_rows, previous_index = set[int](), -1
    for line in lines:
        yield line
        if line.index != previous_index + 1 or line.outcome.status not in ("failed", "refused"):
            failed_rows.clear()
        if line.outcome.status == "failed":
            failed_rows.add(line.row)
        if len(failed_rows) >= MAX_CONSECUTIVE_FAILED_ROWS:
            raise SacoError(
                f"Stopped after {len(failed_rows)} consecutive rows failed: {line.outcome.reason} "
                "Run the same command again to continue and to retry them."
            )
        previous_index = line.index


@dataclass
class _BatchWriter:
    """Generates items on the calling thread, while `executor` checks and saves the previous ones."""

    directory: Path
    batch: PromptBatch
    moderator: Moderator
    method_name: str
    batch_size: int
    executor: Executor
    progress_bar: tqdm

    def generate_lines(self, indices: Sequence[int]) -> Iterator[VerdictLine]:
        """Yield the line of each item in `indices`, in order, once its image is saved."""
        previous_lines: Iterator[VerdictLine] = iter(())
        # The model's batches are those of an uninterrupted run, since batch composition can change a logit's last bits.
        for batch_index, group in groupby(indices, lambda index: index // self.batch_size):
            start, pending_indices = batch_index * self.batch_size, list(group)
            requests = self.batch.create_requests(start, start + self.batch_size, self.moderator.forces_sensitive)
            results = self.moderator.generate(requests)
            yield from previous_lines  # after `generate`, so that saving them overlapped with it
            pending_results = [results[index - start] for index in pending_indices]
            previous_lines = self.executor.map(self._save_image, pending_indices, pending_results)
            self.progress_bar.update(len(pending_indices))
        yield from previous_lines

    def _save_image(self, index: int, result: Generation | Outcome) -> VerdictLine:
        item, outcome = self.batch.items[index], self.moderator.check_output(result)
        path, seed = self.directory / item.file_name, None if item.prompt is None else item.seed
        if outcome.image is None:
            path.unlink(missing_ok=True)  # a truncated file of an earlier run
            return VerdictLine(index, item.row, seed, None, self.method_name, outcome)
        with write_atomically(path) as temporary_path:
            outcome.image.save(temporary_path)
        return VerdictLine(index, item.row, seed, item.file_name, self.method_name, outcome)


def generate_batch(
    directory: Path, batch: PromptBatch, moderator: Moderator, settings: BatchSettings, method_name: str
) -> Counter[str]:
    """Write each image and then its verdict line to `directory`, and return the number of lines by status.

    `method_name` is the `method` of each line. A rerun continues after the last line, and then generates the failed
    and missing images again.
    """
    batch_size, item_count = moderator.compute_batch_size(), len(batch.items)
    with _lock_directory(directory):
        _check_resumable(directory, batch, settings)
        settings.write(directory / SETTINGS_FILE_NAME)
        for temporary_path in (*directory.glob(".*.partial.png"), *directory.glob(".verdicts.*.partial.jsonl")):
            temporary_path.unlink()
        log = VerdictLog(directory / VERDICTS_FILE_NAME, [item.row for item in batch.items])
        with (
            ThreadPoolExecutor(CHECK_THREAD_COUNT) as executor,
            create_progress_bar(item_count - log.status_counts.total(), "Generating") as progress_bar,
        ):
            writer = _BatchWriter(directory, batch, moderator, method_name, batch_size, executor, progress_bar)
            log.append_lines(_stop_after_failures(writer.generate_lines(range(log.line_count, item_count))))
            log.replace_lines(_stop_after_failures(writer.generate_lines(log.retry_indices)))
    return log.status_counts
