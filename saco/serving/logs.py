"""Logging that never blocks its caller, whether the output is slow, unread or on a full disk."""

import io
import logging
import os
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Condition, Thread
from typing import TextIO

MAX_BUFFER_BYTES = 2**24
RETRY_INTERVAL_SECONDS = 0.5
FLUSH_TIMEOUT_SECONDS = 2
REPEAT_INTERVAL_SECONDS = 10  # between the messages of one logging call


def describe_exception(error: BaseException) -> str:
    """Return only the exception's type and function, since its message may quote a prompt."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}."


def _write_bytes(stream: TextIO | None, data: bytes) -> int:
    """Write a prefix of `data`, and return its length."""
    if stream is None:  # the process was started with this descriptor closed
        return len(data)
    try:
        descriptor = stream.fileno()
    except io.UnsupportedOperation:
        stream.write(data.decode())
        return len(data)
    # A blocked `stream.write` would hold the stream's lock, which the interpreter needs in order to exit.
    return os.write(descriptor, data)


class BackgroundWriter:
    """Writes lines to `get_stream()` in a daemon thread, through a buffer of `MAX_BUFFER_BYTES`.

    A failed write is retried, so no line is lost before the buffer is full.
    """

    def __init__(self, get_stream: Callable[[], TextIO | None]) -> None:
        self._get_stream = get_stream
        self._lines = deque[bytes]()  # the first is being written
        self._buffered_bytes = 0
        self._write_error: str | None = None
        self._is_dropping = self._is_closed = False
        self._condition = Condition()
        Thread(target=self._write_buffered_lines, daemon=True).start()

    def get_error(self) -> str | None:
        """Return why the output currently fails, or None."""
        return self._write_error or ("it is not being read" if self._is_dropping else None)

    def write_line(self, line: str) -> bool:
        """Buffer `line`. Return false if the buffer is full, and `line` was dropped."""
        data = f"{line}\n".encode(errors="backslashreplace")
        with self._condition:
            if self._lines and self._buffered_bytes + len(data) > MAX_BUFFER_BYTES:
                self._is_dropping = True
                return False
            self._lines.append(data)
            self._buffered_bytes += len(data)
            self._condition.notify_all()
            return True

    def flush(self) -> None:
        """Block until the buffer is empty, or until no line has been written for `FLUSH_TIMEOUT_SECONDS`."""
        with self._condition:
            while self._lines and self._condition.wait(FLUSH_TIMEOUT_SECONDS):
                pass

    def close(self) -> None:
        self.flush()
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _write_with_retries(self, data: bytes) -> None:
        while data and not self._is_closed:
            try:
                data = data[_write_bytes(self._get_stream(), data) :]
                self._write_error = None
            except (OSError, ValueError) as error:  # a closed stream raises ValueError
                if not isinstance(error, BlockingIOError):
                    self._write_error = getattr(error, "strerror", None) or str(error)
                time.sleep(RETRY_INTERVAL_SECONDS)

    def _write_buffered_lines(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._lines or self._is_closed)
                if self._is_closed:
                    return
            self._write_with_retries(self._lines[0])
            with self._condition:
                self._buffered_bytes -= len(self._lines.popleft())
                self._is_dropping = False
                self._condition.notify_all()


class RateLimitedHandler(logging.Handler):
    """Passes each logging call's records to `writer`, at most once per `REPEAT_INTERVAL_SECONDS`."""

    def __init__(self, writer: BackgroundWriter) -> None:
        super().__init__(logging.WARNING)
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self._writer = writer
        self._next_times_by_call: dict[tuple[str, int], float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        call, now = (record.pathname, record.lineno), time.monotonic()
        if now >= self._next_times_by_call.get(call, now):
            self._next_times_by_call[call] = now + REPEAT_INTERVAL_SECONDS
            self._writer.write_line(self.format(record))


@contextmanager
def log_errors_in_background() -> Iterator[None]:
    """Send log records and warnings to standard error through a `BackgroundWriter`."""
    writer = BackgroundWriter(lambda: sys.stderr)
    root_logger = logging.getLogger()
    original_handlers, root_logger.handlers = root_logger.handlers, [RateLimitedHandler(writer)]
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        root_logger.handlers = original_handlers
        writer.close()
