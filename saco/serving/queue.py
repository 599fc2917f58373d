"""A bounded queue of images, which one worker thread generates in batches that span requests."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Condition, Thread
from typing import NamedTuple

from saco.engine.generation import Generation
from saco.engine.request import GenerationRequest
from saco.moderation.moderator import CHECK_THREAD_COUNT, Moderator, Outcome
from saco.serving.logs import describe_exception

MIN_LENGTH_BUCKET = 32  # in text tokens
MAX_BYPASS_COUNT = 2  # the batches of shorter prompts that may start ahead of an older job
PROBE_INTERVAL_SECONDS = 5
THROUGHPUT_DECAY = 0.8  # per batch
# A batch has stalled once it exceeds both of these: a duration, and a multiple of its estimated duration.
MIN_STALL_SECONDS = 600
STALL_FACTOR = 50

logger = logging.getLogger(__name__)


class JobResult(NamedTuple):
    outcome: Outcome
    encoded_image: str | None  # None unless the image may be sent


@dataclass(eq=False)
class Job:
    """One image to generate. Only jobs with the same `moderator` and `length_bucket` share a batch."""

    moderator: Moderator
    request: GenerationRequest
    encode_image: Callable[[Outcome], str | None]
    future: Future[JobResult] = field(default_factory=Future)
    length_bucket: int = 0  # 0 until the worker has tokenized the prompt
    bypass_count: int = 0
    is_probe: bool = False

    def set_result(self, result: JobResult) -> None:
        with suppress(InvalidStateError):  # the job was cancelled or aborted
            self.future.set_result(result)


def _build_failure(error: BaseException) -> Outcome:
    return Outcome("failed", reason=describe_exception(error))


def _compute_length_bucket(job: Job) -> int:
    """Round the prompt's token count up to a power of two. A batch pads every prompt to its longest."""
    try:
        token_count = len(job.moderator.model.backbone.text.get_token_spans(job.request.prompt))
    except Exception:  # generation raises the same error, and fails only this job
        return MIN_LENGTH_BUCKET
    return max(1 << (token_count - 1).bit_length(), MIN_LENGTH_BUCKET)


def select_batch(jobs: Sequence[Job]) -> list[Job]:
    """Return the next batch from `jobs`, oldest first, and increment `bypass_count` of the jobs that it overtakes.

    The shortest prompts go first, unless the oldest job has been bypassed `MAX_BYPASS_COUNT` times.
    """
    first_job = jobs[0] if jobs[0].bypass_count >= MAX_BYPASS_COUNT else min(jobs, key=lambda job: job.length_bucket)
    for job in jobs[: jobs.index(first_job)]:
        job.bypass_count += 1
    compatible_jobs = [
        job for job in jobs if job.moderator is first_job.moderator and job.length_bucket == first_job.length_bucket
    ]
    return compatible_jobs[: first_job.moderator.compute_batch_size()]


class JobQueue:
    """Generates the submitted jobs, and tracks whether generation works.

    - `capacity`: the limit on pending jobs, which callers enforce through `has_capacity`.
    - `on_batch`: called with the size of each batch as it starts.
    - `create_probe_job`: returns a job that a working model completes. One runs after a failure, to distinguish a
      faulty model from a faulty request, and then every `PROBE_INTERVAL_SECONDS` until an image succeeds.
    """

    def __init__(self, capacity: int, on_batch: Callable[[int], None], create_probe_job: Callable[[], Job]) -> None:
        self._capacity, self._on_batch, self._create_probe_job = capacity, on_batch, create_probe_job
        self.is_probe_failing = False
        self.abort_reason: str | None = None  # set if the worker has died or stalled
        self._pending_jobs: list[Job] = []
        self._running_jobs: list[Job] = []
        self._batch_start_time = 0.0
        self._next_probe_time: float | None = None
        self._recent_seconds = self._recent_image_count = 0.0  # exponentially decaying sums over batches
        self._condition, self._is_closed = Condition(), False
        self._check_executor = ThreadPoolExecutor(CHECK_THREAD_COUNT)
        self._worker = Thread(target=self._run_worker, daemon=True)
        self._worker.start()

    def __len__(self) -> int:
        return len(self._pending_jobs)

    def has_capacity(self, job_count: int, reserved_count: int) -> bool:
        """Whether `job_count` jobs fit beside the pending and `reserved_count` ones. An empty queue fits any number."""
        used_count = len(self) + reserved_count
        return used_count == 0 or used_count + job_count <= self._capacity

    def _estimate_image_seconds(self) -> float:
        return self._recent_seconds / self._recent_image_count if self._recent_image_count else 0.0

    def estimate_wait_seconds(self, reserved_count: int) -> float:
        """Estimate the time until the running, pending and `reserved_count` jobs have finished."""
        with self._condition:
            running_count = len(self._running_jobs)
            elapsed_seconds = time.monotonic() - self._batch_start_time if running_count else 0.0
            image_seconds = max(self._estimate_image_seconds(), elapsed_seconds / max(running_count, 1))
            return (running_count + len(self) + reserved_count) * image_seconds - elapsed_seconds

    def submit_jobs(self, jobs: Sequence[Job]) -> None:
        """Enqueue `jobs`. If the queue has been aborted, they fail at once."""
        with self._condition:
            self._pending_jobs += jobs
            self._condition.notify()
            if self.abort_reason:
                self._fail_unfinished_jobs()

    def cancel_jobs(self, jobs: Sequence[Job]) -> None:
        """Remove those of `jobs` that are still pending."""
        with self._condition:
            self._pending_jobs = [job for job in self._pending_jobs if job not in jobs]

    def abort_if_stalled(self) -> None:
        """Fail all jobs if the running batch has exceeded its timeout, as when a device call never returns."""
        with self._condition:
            estimated_seconds = len(self._running_jobs) * self._estimate_image_seconds()
            timeout_seconds = max(MIN_STALL_SECONDS, STALL_FACTOR * estimated_seconds)
            if self._running_jobs and time.monotonic() - self._batch_start_time > timeout_seconds:
                self._abort(f"A batch did not finish within {timeout_seconds:.0f} seconds.")

    def close(self) -> None:
        """Block until every accepted job has finished or failed, and stop the threads."""
        with self._condition:
            self._is_closed = True
            self._condition.notify()
        while self._worker.is_alive() and not self.abort_reason:
            self._worker.join(1)
            self.abort_if_stalled()
        self._check_executor.shutdown(wait=not self.abort_reason)

    def _abort(self, reason: str) -> None:
        with self._condition:
            self.abort_reason = self.abort_reason or reason
            self._fail_unfinished_jobs()

    def _fail_unfinished_jobs(self) -> None:
        for job in (*self._running_jobs, *self._pending_jobs):
            job.set_result(JobResult(Outcome("failed", reason=self.abort_reason), None))
        self._running_jobs, self._pending_jobs = [], []

    def _wait_for_jobs(self) -> list[Job]:
        """Block until a probe is due or a job is pending. Return an empty list once the queue is closed and empty."""
        with self._condition:
            while not self.abort_reason and (self._pending_jobs or not self._is_closed):
                probe_delay = None if self._next_probe_time is None else self._next_probe_time - time.monotonic()
                if probe_delay is not None and probe_delay <= 0:
                    self._next_probe_time = None
                    probe_job = self._create_probe_job()
                    probe_job.is_probe = True
                    self._pending_jobs.insert(0, probe_job)
                    return [probe_job]
                if self._pending_jobs:
                    return list(self._pending_jobs)
                self._condition.wait(probe_delay)
            return []

    def _dequeue_batch(self) -> list[Job]:
        """Block until a job is queued, then dequeue up to one batch. There is no batching delay."""
        while candidates := self._wait_for_jobs():
            # In the worker, since the tokenizer is not thread-safe, and outside the lock, which the event loop takes.
            for job in candidates:
                job.length_bucket = job.length_bucket or _compute_length_bucket(job)
            with self._condition:
                remaining_candidates = [job for job in self._pending_jobs if job.length_bucket]
                if remaining_candidates:
                    batch = select_batch(remaining_candidates)
                    self._pending_jobs = [job for job in self._pending_jobs if job not in batch]
                    self._running_jobs, self._batch_start_time = batch, time.monotonic()
                    return batch
        return []

    def _generate_batch(self, jobs: Sequence[Job]) -> list[Generation | Outcome]:
        try:
            return jobs[0].moderator.generate([job.request for job in jobs])
        except Exception as error:  # no request may fail the other requests or stop the worker
            if len(jobs) == 1:
                return [_build_failure(error)]
        # Outside the except block, whose traceback would keep the failed batch's tensors allocated.
        return [result for job in jobs for result in self._generate_batch([job])]

    def _update_health(self, job: Job, outcome: Outcome) -> None:
        with self._condition:
            if outcome.status != "failed":
                if job.is_probe or outcome.image is not None:  # a withheld image has not exercised the checks
                    self.is_probe_failing, self._next_probe_time = False, None
            elif job.is_probe:
                logger.error("The health probe failed: %s", outcome.reason)
                self.is_probe_failing, self._next_probe_time = True, time.monotonic() + PROBE_INTERVAL_SECONDS
                self._condition.notify()
            elif not self.is_probe_failing:
                self._next_probe_time = time.monotonic()
                self._condition.notify()

    def _complete_job(self, job: Job, result: Generation | Outcome) -> None:
        if job.future.done():
            return
        try:
            outcome = job.moderator.check_output(result)
            job_result = JobResult(outcome, job.encode_image(outcome))
        except BaseException as error:  # an image that could not be checked is never sent
            job_result = JobResult(_build_failure(error), None)
        self._update_health(job, job_result.outcome)
        job.set_result(job_result)

    def _finish_batch(self, results: Sequence[Generation | Outcome]) -> None:
        """Add the batch to the throughput estimate, unless no image was generated."""
        with self._condition:
            self._running_jobs = []
            if any(isinstance(result, Generation) for result in results):
                elapsed_seconds = time.monotonic() - self._batch_start_time
                self._recent_seconds = THROUGHPUT_DECAY * self._recent_seconds + elapsed_seconds
                self._recent_image_count = THROUGHPUT_DECAY * self._recent_image_count + len(results)

    def _run_worker(self) -> None:
        pending_checks: list[Future[None]] = []
        try:
            while batch := self._dequeue_batch():
                self._on_batch(len(batch))
                results = self._generate_batch(batch)
                wait(pending_checks)  # so that at most two batches are in memory
                pending_checks = [
                    self._check_executor.submit(self._complete_job, job, result)
                    for job, result in zip(batch, results, strict=True)
                ]
                self._finish_batch(results)
        except BaseException as error:
            self._abort(describe_exception(error))
