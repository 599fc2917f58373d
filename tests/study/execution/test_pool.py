"""The pool of warm workers."""

from multiprocessing import Pipe
from threading import Thread

from support.workflow import ROOT

from saco.study.execution.pool import WorkerPool
from saco.study.execution.records import JobRequest
from saco.study.execution.startup import list_visible_gpus

# In its own module, so that the workers import neither pytest nor PyTorch. It returns once two jobs have run at once.
STAGE = """
import os, pathlib, time

def append_gpu(out: pathlib.Path):
    with out.open("a") as file:
        file.write(os.environ["CUDA_VISIBLE_DEVICES"] + "\\n")
    while len(out.read_text().split()) < 2:
        time.sleep(0.05)
"""


def test_concurrent_jobs_get_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    (tmp_path / "gpu_stage.py").write_text(STAGE)
    monkeypatch.syspath_prepend(tmp_path)
    # Workers inherit sys.path. A test that loaded saco/methods/saco.py as a plug-in has left its directory first.
    monkeypatch.syspath_prepend(ROOT)
    request = JobRequest(
        rule="gpu",
        wildcards={},
        stage="gpu_stage:append_gpu",
        arguments={"out": str(tmp_path / "gpus")},
        results_dir=tmp_path,
        settings={},
        external_digests={},
        inputs=[],
        outputs=[],
        is_recorded=False,
    )
    (tmp_path / "request.json").write_text(request.model_dump_json())
    job = {"request_file": str(tmp_path / "request.json"), "log_file": str(tmp_path / "log")}
    job |= {"thread_count": 1, "loads_models": False}
    pool = WorkerPool(list_visible_gpus())
    client, _other_end = Pipe()  # closing the other end would cancel the jobs
    threads = [Thread(target=pool.run_job, args=(job, client), daemon=True) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(timeout=120)
    assert sorted((tmp_path / "gpus").read_text().split()) == ["3", "5"]
