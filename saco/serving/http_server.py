"""Runs the application under uvicorn, with the timeouts and the connection limit for which uvicorn has no setting."""

import asyncio
import logging
import os
import resource
import signal
import socket
import time
from contextlib import suppress
from functools import partial
from typing import Any, cast

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.h11_impl import H11Protocol

from saco.core.errors import SacoError
from saco.serving.logs import log_errors_in_background
from saco.serving.queue import JobQueue

CLIENT_TIMEOUT_SECONDS = 10  # for sending a request's headers, and for any progress in reading a response
KEEP_ALIVE_SECONDS = 5
EXIT_DELAY_SECONDS = 5  # after the worker has stopped, so that a health check can observe the 503
LISTEN_BACKLOG = 2048
ACCEPT_BATCH_SIZE = 8  # connections per iteration of the event loop
EXTRA_CONNECTION_COUNT = 1024  # in addition to one for each image of the queue's capacity
MAX_SPARE_CONNECTION_COUNT = 256  # that accepted requests leave free, for health checks and 429 responses
RESERVED_DESCRIPTOR_COUNT = 64  # for files, and for connections that are accepted but not yet counted
SEND_BUFFER_BYTES = 2**18  # the kernel's default grows to megabytes, which hides a slow reader's progress

logger = logging.getLogger(__name__)


def reserve_connections(connection_count: int) -> int:
    """Raise the soft limit on open files for `connection_count` connections, and return how many of them fit."""
    other_count = len(os.listdir("/dev/fd")) + RESERVED_DESCRIPTOR_COUNT  # noqa: PTH208
    required_limit = connection_count + other_count
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY or soft_limit >= required_limit:
        return connection_count
    new_limit = required_limit if hard_limit == resource.RLIM_INFINITY else min(required_limit, hard_limit)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
        soft_limit = new_limit
    return max(soft_limit - other_count, ACCEPT_BATCH_SIZE)


class TimeoutProtocol(H11Protocol):
    """Closes a connection whose client stalls, and keeps at most `max_connections` open.

    uvicorn's `timeout_keep_alive` applies only between a response and the next byte. Its `limit_concurrency` closes no
    connection, and lets idle ones cause a 503 for every request.
    """

    def __init__(self, *args: Any, max_connections: int, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._max_connections = max_connections
        self._timer: asyncio.TimerHandle | None = None
        self._timer_start_time = 0.0
        self._unsent_bytes = 0  # when the timer started

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._restart_timer()
        if len(self.connections) > self._max_connections:
            logger.warning(
                "The limit of %d connections is reached. Closing the longest idle one.", self._max_connections
            )
            connections = cast(set[TimeoutProtocol], self.connections)
            waiting_connections = [connection for connection in connections if connection._is_waiting_for_client()]
            min(waiting_connections, key=lambda connection: connection._timer_start_time)._abort_connection()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._restart_timer()
        super().on_response_complete()

    def _has_active_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _is_waiting_for_client(self) -> bool:
        return not self._has_active_request() or self.cycle.more_body or self.flow.write_paused

    def _abort_connection(self) -> None:
        self.connections.discard(self)  # at once, so that the next connection does not select this one again
        self.transport.abort()

    def _restart_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_start_time, self._unsent_bytes = time.monotonic(), self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self._check_progress)

    def _check_progress(self) -> None:
        """An active request needs no timeout here: the middleware limits its body, and the queue its generation."""
        if self._unsent_bytes:
            is_stalled = self.transport.get_write_buffer_size() >= self._unsent_bytes
        else:
            is_stalled = not self._has_active_request()
        if is_stalled:
            self._abort_connection()
        else:
            self._restart_timer()


class ImageServer(uvicorn.Server):
    """Serves `app`, a result of `create_app`, on the bound socket `listener`, which it starts listening on."""

    def __init__(self, app: FastAPI, listener: socket.socket, queue_capacity: int) -> None:
        max_connections = reserve_connections(queue_capacity + EXTRA_CONNECTION_COUNT)
        app.state.service.max_active_requests = max_connections - min(max_connections // 4, MAX_SPARE_CONNECTION_COUNT)
        protocol_factory: Any = partial(TimeoutProtocol, max_connections=max_connections)
        config = uvicorn.Config(
            app,
            http=protocol_factory,
            ws="none",
            backlog=ACCEPT_BATCH_SIZE,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            log_config=None,
            log_level="warning",
            access_log=False,
        )
        super().__init__(config)
        self._listener = listener
        self._queue: JobQueue = app.state.service.queue
        self._exit_time: float | None = None
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)  # connections inherit it
        listener.listen(LISTEN_BACKLOG)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio uses `backlog` both for listen() and as the number of connections to accept at once. Accepting
        # LISTEN_BACKLOG at once could exhaust the descriptors before the connection limit applies.
        self._listener.listen(LISTEN_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if self._queue.abort_reason:
            self._exit_time = self._exit_time or time.monotonic() + EXIT_DELAY_SECONDS
            if time.monotonic() >= self._exit_time:
                self.should_exit = True
        return await super().on_tick(counter)

    def run_until_exit(self) -> None:
        """Serve until a signal arrives. Raise `SacoError` if the generation thread has died or stalled."""
        # uvicorn completes the accepted requests and then raises SIGTERM again; this handler keeps the exit code 0.
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "should_exit", True))
        with log_errors_in_background():
            self.run([self._listener])
        if self._queue.abort_reason:
            raise SacoError(f"The generation thread has stopped: {self._queue.abort_reason}")
