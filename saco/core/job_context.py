"""Collects what a stage reports to its job's record, in addition to its outputs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class JobContext:
    files_read: set[Path] = field(default_factory=set)  # dependencies that are known only at run time
    warnings: list[str] = field(default_factory=list)  # printed when the run ends
    is_complete: bool = True  # if false, the next run repeats the job
    exit_stack: ExitStack = field(default_factory=ExitStack)  # closed when the job ends

    def warn(self, message: str) -> None:
        logging.getLogger("saco").warning(message)
        self.warnings.append(message)


_current_context: ContextVar[JobContext] = ContextVar("job_context")


def get_job_context() -> JobContext:
    """Return the context of the running job. Outside a job, return a new context that nothing reads."""
    return _current_context.get(JobContext())


@contextmanager
def open_job_context() -> Iterator[JobContext]:
    """Yield a new context, which `get_job_context` returns inside the block."""
    context = JobContext()
    token = _current_context.set(context)
    try:
        with context.exit_stack:
            yield context
    finally:
        _current_context.reset(token)
