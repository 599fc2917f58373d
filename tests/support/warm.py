"""Runs `python -m MODULE` in a fork of a process that has already imported SaCo and the large libraries.

Importing them takes longer than most of what the tests then do.
"""

import multiprocessing
import os
import runpy
import sys
import tempfile
from functools import cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

TESTS_DIRECTORY = Path(__file__).parents[1]
ORIGINAL_ENVIRONMENT = dict(os.environ)  # the fork server must not inherit one test's variables


@cache
def _start_fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["support.preload"])
    search_path = os.pathsep.join(map(str, [TESTS_DIRECTORY.parent, TESTS_DIRECTORY]))
    with patch.dict(os.environ, ORIGINAL_ENVIRONMENT | {"PYTHONPATH": search_path}, clear=True):
        forkserver.ensure_running()
    return context


def _apply_python_path(python_path):
    """Import SaCo again if `python_path` has another copy of it, or a sitecustomize.py that may patch it first."""
    directories = [Path(entry) for entry in python_path.split(os.pathsep) if entry]
    sys.path[:0] = map(str, directories)
    startup_files = [path for directory in directories for path in directory.glob("sitecustomize.py")]
    has_other_copy = any((path / "saco").is_dir() and path != TESTS_DIRECTORY.parent for path in directories)
    if startup_files or has_other_copy:
        for name in [name for name in sys.modules if name.partition(".")[0] == "saco"]:
            del sys.modules[name]
    for startup_file in startup_files:
        exec(startup_file.read_text(), {})


def _run_module(arguments, directory, environment, log_file, prepare):
    os.setsid()
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    with Path(log_file).open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    _apply_python_path(environment.get("PYTHONPATH", ""))
    from saco.study.execution import pool

    pool.START_METHOD = "fork"  # so that the workers inherit the imports too
    sys.argv = arguments
    if prepare:
        prepare()
    try:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()  # a forked worker inherits Snakemake's SIGTERM handler


def start_warm(arguments, directory, log_file=os.devnull, prepare=None, environment=None):
    """Return the process, which leads a new process group. It calls `prepare` first. `environment` adds variables."""
    environment = {**os.environ, **(environment or {})}
    process_arguments = (list(map(str, arguments)), directory, environment, log_file, prepare)
    process = _start_fork_server().Process(target=_run_module, args=process_arguments)
    process.start()
    return process


def run_warm(arguments, directory, prepare=None, environment=None):
    """Return the exit code, and the combined stdout and stderr."""
    with tempfile.NamedTemporaryFile("r") as log_file:
        process = start_warm(arguments, directory, log_file.name, prepare, environment)
        try:
            process.join()
        finally:
            process.kill()  # Ctrl-C does not reach its process group
        return process.exitcode, log_file.read()
