"""Runs a job's stage in a worker process that outlives the job, and so keeps its imports and models.

Loading PyTorch and a model takes longer than most jobs of a small study. The scheduling process calls `start_server`.
Without a server, as on a cluster node, a job runs its stage in its own process.

Every job imports this module, so it imports only the standard library at the top level.
"""

import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener, wait
from multiprocessing.process import BaseProcess
from typing import Any

ADDRESS_VARIABLE = "SACO_WORKERS"
START_METHOD = "spawn"  # each worker must initialize CUDA itself, on its own GPU


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run_worker(pipe: Connection, gpu: str | None) -> None:
    from tqdm import tqdm

    from saco.study.execution.worker import execute_job

    # tqdm's default lock is a semaphore, which Python reports as leaked when a worker is killed.
    tqdm.set_lock(threading.RLock())
    if gpu is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            pipe.send(execute_job(**pipe.recv()))


class WorkerPool:
    """Starts workers on demand, each on the one of `gpus` that has the fewest workers."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = gpus
        self._lock = threading.Lock()
        self._idle_workers: list[tuple[BaseProcess, Connection]] = []
        self._gpu_by_worker: dict[BaseProcess, str | None] = {}

    def _acquire_worker(self) -> tuple[BaseProcess, Connection]:
        with self._lock:
            if self._idle_workers:
                return self._idle_workers.pop()
            assigned_gpus = list(self._gpu_by_worker.values())
            gpu = min(self._gpus, key=assigned_gpus.count, default=None)
            pipe, worker_pipe = multiprocessing.Pipe()
            context = multiprocessing.get_context(START_METHOD)
            worker = context.Process(target=_run_worker, args=(worker_pipe, gpu), daemon=True)  # type: ignore[attr-defined]
            worker.start()
            worker_pipe.close()
            self._gpu_by_worker[worker] = gpu
            return worker, pipe

    def run_job(self, job: dict[str, Any], client: Connection) -> str | None:
        """Call `execute_job(**job)` in a worker, and return its error message or None.

        The worker is killed if the stage fails or `client` disconnects.
        """
        worker, pipe = self._acquire_worker()
        error_message = "The job was cancelled, or its worker process died, possibly because it ran out of memory."
        with suppress(EOFError, ConnectionError):
            pipe.send(job)
            if pipe in wait([pipe, client]):
                error_message = pipe.recv()
        with self._lock:
            if error_message is None:
                self._idle_workers.append((worker, pipe))
            else:
                worker.kill()
                del self._gpu_by_worker[worker]
        return error_message


def _handle_client(client: Connection, model_pool: WorkerPool, light_pool: WorkerPool) -> None:
    with client, suppress(EOFError, BrokenPipeError):
        job = json.loads(client.recv_bytes())
        pool = model_pool if job["loads_models"] else light_pool
        client.send_bytes(json.dumps(pool.run_job(job, client)).encode())


def start_server(gpus: Sequence[str]) -> None:
    """Accept jobs from child processes until this process exits. The socket's directory is private to the user."""
    listener = Listener(family="AF_UNIX", backlog=128)
    os.environ[ADDRESS_VARIABLE] = str(listener.address)
    # By default glibc returns each large tensor's memory to the kernel, and page-faults it in again for the next layer.
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(2**28))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2**29))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's threads would spin on the other jobs' cores
    # With separate pools, no more workers hold a model than the number of model jobs that ran concurrently.
    model_pool, light_pool = WorkerPool(gpus), WorkerPool(())

    def accept_clients() -> None:
        while True:
            client = listener.accept()
            threading.Thread(target=_handle_client, args=(client, model_pool, light_pool), daemon=True).start()

    threading.Thread(target=accept_clients, daemon=True).start()


def submit_job(request_file: str, log_file: str, thread_count: int, loads_models: bool) -> None:
    """Run a job on the server's workers, or in this process if there is no server. Exit with status 1 if it fails."""
    job: dict[str, Any] = {
        "request_file": request_file,
        "log_file": log_file,
        "thread_count": thread_count,
        "loads_models": loads_models,
    }
    if ADDRESS_VARIABLE in os.environ:
        with Client(os.environ[ADDRESS_VARIABLE]) as server:
            server.send_bytes(json.dumps(job).encode())
            error_message = json.loads(server.recv_bytes())
    else:
        from saco.study.execution.worker import execute_job

        error_message = execute_job(**job)
    if error_message is not None:
        print(f"saco: {error_message} (log: {log_file})", file=sys.stderr)
        raise SystemExit(1)
