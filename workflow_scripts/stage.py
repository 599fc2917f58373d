"""Runs one job of the workflow: stage.py REQUEST_FILE LOG_FILE THREAD_COUNT LOADS_MODELS (True or False)."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path


def import_adjacent_package() -> None:
    """Import the `saco` that this script belongs to. A conda environment has the dependencies, but not SaCo.

    Extending `sys.path` would also expose the other packages that are installed beside it.
    """
    workflow_directory = Path(__file__).absolute().parents[1]
    # The workflow is beside the package in a checkout, and inside it in a wheel.
    spec = PathFinder.find_spec("saco", [str(workflow_directory), str(workflow_directory.parent.parent)])
    assert spec and spec.loader
    sys.modules["saco"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["saco"])


if __name__ == "__main__":
    import_adjacent_package()
    from saco.study.execution.pool import submit_job

    request_file, log_file, thread_count, loads_models = sys.argv[1:]
    submit_job(request_file, log_file, int(thread_count), loads_models=loads_models == "True")
