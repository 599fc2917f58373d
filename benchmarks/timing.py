"""Measures the wall time of functions and of `saco` commands."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

Result = TypeVar("Result")


def _read_synchronised_clock() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_call(function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function` and its wall time in seconds, including the GPU work that it queues."""
    start = _read_synchronised_clock()
    result = function()
    return result, _read_synchronised_clock() - start


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum wall time of `repeat_count` calls."""
    return min(time_call(function)[1] for _ in range(repeat_count))


def profile_command(working_directory: Path, *arguments: str) -> None:
    """Run `saco` with `arguments`, and print its wall time and the peak memory of its largest process."""
    log_path = working_directory / "log"
    with log_path.open("w") as log:
        start = time.perf_counter()
        command = [sys.executable, "-m", "saco", *arguments]
        process = subprocess.Popen(command, cwd=working_directory, stdout=log, stderr=log)
        _, exit_status, usage = os.wait4(process.pid, 0)
    if exit_status:
        raise SystemExit(log_path.read_text()[-2000:])
    print(f"saco {' '.join(arguments)}: {time.perf_counter() - start:.2f} s, {usage.ru_maxrss / 2**20:.2f} GB")
