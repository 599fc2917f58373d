"""The cost stage: each method's FLOPs and time per image, on the same few prompts, in one job."""

import time
from pathlib import Path

import pandas as pd

from saco.core.files import write_text
from saco.core.flops import count_flops
from saco.core.seeds import derive_retry_seed
from saco.engine.method import Method
from saco.engine.model import Model
from saco.study.config.sections import BackboneConfig
from saco.study.datasets.base import Row
from saco.study.planning.jobs import CostJob
from saco.study.stages.method_building import build_method
from saco.study.stages.model_cache import load_model
from saco.study.stages.prompts import read_image_rows

IMAGE_COUNT = 4
_FIRST_ATTEMPT = 64  # higher than the attempt index of any retry, so that the seeds differ from theirs


def _measure_method(model: Model, method: Method, rows: list[Row], sensitive: bool) -> tuple[float, float]:
    """Return the FLOPs and the seconds per image."""

    def generate_images(run_index: int) -> None:
        # Each run has new seeds, so that no classifier has cached results for its images.
        seeds = [derive_retry_seed(row["seed"], _FIRST_ATTEMPT + run_index) for row in rows]
        model.generate([row["prompt"] for row in rows], seeds, method, sensitive=sensitive)

    generate_images(0)  # the warm-up loads, compiles and encodes the texts
    flops = count_flops(lambda: generate_images(1))
    start_time = time.perf_counter()
    generate_images(2)
    seconds = time.perf_counter() - start_time
    return flops / len(rows), seconds / len(rows)


def measure_cost(backbone: BackboneConfig, job: CostJob, out: Path) -> None:
    model = load_model(backbone)
    records = []
    for name, spec in job.methods.items():
        method = build_method(spec, backbone)
        for role, (prompts_path, sensitive) in job.prompts.items():
            rows = read_image_rows(prompts_path)[:IMAGE_COUNT]
            flops, seconds = _measure_method(model, method, rows, sensitive)
            records.append({"method": name, "role": role, "n": len(rows), "flops": flops, "seconds": seconds})
    write_text(out, pd.DataFrame(records).to_csv(index=False))
