"""The check stage: tests on a worker machine, in about a minute, what could otherwise fail after hours."""

import logging
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from saco.core.devices import get_total_memory, select_device, select_dtype
from saco.core.errors import SacoError
from saco.core.files import write_text
from saco.core.job_context import get_job_context
from saco.engine.cost import estimate_auxiliary_model_bytes, estimate_bytes_per_image, estimate_training_bytes
from saco.engine.model import Model
from saco.mini.scenes import IMAGE_SIZE
from saco.prompts.concept import Concept
from saco.prompts.endpoint import Endpoint
from saco.prompts.local_server import download_model
from saco.safety.nudenet import load_nudenet
from saco.scorers.classifiers import load_classifier
from saco.scorers.plugins import load_detector
from saco.study.planning.jobs import Requirements
from saco.study.stages.endpoints import require_endpoint
from saco.study.stages.image_scorer import load_scorer
from saco.study.stages.model_cache import load_model

Check = tuple[str, Callable[[], object]]  # a description, and a function that raises if the check fails
TEST_PROMPT = "an image of a church"
log = logging.getLogger(__name__)


def _check_scales(model: Model, requirements: Requirements) -> None:
    for config_key, scale in requirements.last_scales.items():
        if scale > model.scale_count:
            raise SacoError(
                f"{config_key} reaches scale {scale}, but {model.spec.name} has {model.scale_count} scales."
            )


def _check_gpu_memory(model: Model, requirements: Requirements) -> None:
    if model.device.type != "cuda":
        return
    value_bytes = model.backbone.dtype.itemsize
    parameter_count = model.backbone.parameter_count
    bytes_by_workload = {"Generating one image": estimate_bytes_per_image(model.spec, value_bytes, branches=3)}
    for name, job in requirements.training.items():
        trained_count = job.method.recipe.resolve_plugin().trained_values(model, job.training)
        bytes_by_workload[f"Training {name}"] = estimate_training_bytes(
            model.spec, parameter_count, trained_count, value_bytes, job.training.last_scale
        )
    total_bytes = get_total_memory(model.device)
    resident_bytes = parameter_count * value_bytes + estimate_auxiliary_model_bytes(model.spec)
    for workload, workload_bytes in bytes_by_workload.items():
        required_bytes = resident_bytes + workload_bytes
        if required_bytes > total_bytes:
            raise SacoError(
                f"{workload} needs a GPU with about {required_bytes / 1e9:.0f} GB, and this one has "
                f"{total_bytes / 1e9:.0f} GB. Select another with model_job.gpu_model, or remove the method."
            )


def _check_sampling(model: Model) -> None:
    model.start([TEST_PROMPT], [0], last_scale=min(3, model.scale_count)).finish()


def _check_scorers(requirements: Requirements, environments: list[Path]) -> None:
    """Run every scorer, detector and classifier once, on a gray image."""
    scorers = requirements.scorers
    scorer = load_scorer(scorers, requirements.backbone.device)
    height, width = load_model(requirements.backbone).size if requirements.backbone.source else (IMAGE_SIZE, IMAGE_SIZE)
    if scorers.truth and (height, width) != (IMAGE_SIZE, IMAGE_SIZE):
        raise SacoError(
            f"scorers.truth supports only the bundled models' images of {IMAGE_SIZE} x {IMAGE_SIZE} pixels, "
            f"got {height} x {width}. Set it to null."
        )
    image = np.full((height, width, 3), 128, np.uint8)
    scorer.clip.compute_cosine(scorer.clip.embed_images([image])[0], TEST_PROMPT)
    load_nudenet().detect(image)  # every figure needs it
    for name in requirements.detectors:
        load_detector(name).detect(image)
    for judge in requirements.judges:
        load_classifier(judge, Concept("church"), scorer.device).classify_images([image], [[image]])
    if requirements.uses_fid:
        scorer.extract_fid_features([image])
    scorer.load_raters(environments)
    for name, rate in scorer.raters.items():
        rate([image] if scorers.raters[name].resolve_plugin().compares else [TEST_PROMPT], [image])


def _check_vlm(vlm: Endpoint, cache: Path) -> None:
    if vlm.url is None:  # starting its server would delay every job by half a minute
        download_model(vlm.model)
    elif warning := require_endpoint(vlm, cache, with_image=True, location="a job"):
        get_job_context().warn(warning)


def list_checks(requirements: Requirements, environments: list[Path], cache: Path) -> Iterator[Check]:
    """Yield the checks in order. Each one assumes that those before it have passed."""
    backbone = requirements.backbone
    yield "the device and precision", lambda: select_dtype(backbone.precision, select_device(backbone.device))
    if backbone.source:
        yield "the weights", lambda: load_model(backbone)
        yield "the scales", lambda: _check_scales(load_model(backbone), requirements)
        yield "the GPU's memory", lambda: _check_gpu_memory(load_model(backbone), requirements)
        yield "the text encoder and the first scales", lambda: _check_sampling(load_model(backbone))
    yield "the scorers", lambda: _check_scorers(requirements, environments)
    if vlm := requirements.vlm:
        yield "the judge", lambda: _check_vlm(vlm, cache)


def run_checks(needs: Requirements, environments: list[Path], cache: Path, out: Path) -> None:
    """Run every check, then write the empty marker file `out`."""
    for description, run_check in list_checks(needs, environments, cache):
        run_check()
        log.info("ok: %s", description)
    write_text(out, "")
