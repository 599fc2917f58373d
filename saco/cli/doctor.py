"""saco doctor: checks a study's requirements, and estimates its time and storage, before a long run."""

import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import open_clip
import torch
from huggingface_hub import hf_hub_download, snapshot_download

from saco import launch
from saco.core.errors import SacoError
from saco.engine.cost import estimate_flops
from saco.engine.loading import list_hub_files, locate_model
from saco.engine.model import Model
from saco.engine.model_files import find_model_directory, find_text_encoder, find_vae
from saco.engine.specs import HUB_REPOSITORY, RELEASED_MODELS
from saco.scorers.classifiers import CLIP_CLASSIFIER_MODELS
from saco.scorers.fid import Inception
from saco.study.config.layers import expand_config_directory, merge_with_defaults, read_config_file
from saco.study.config.sections import BackboneConfig
from saco.study.config.study import validate_config
from saco.study.execution.rule_reader import CHECK_FILE
from saco.study.planning.plan import Plan
from saco.study.stages.check import list_checks
from saco.study.stages.endpoints import probe_endpoint
from saco.study.stages.environment import create_environment
from saco.study.stages.image_scorer import load_scorer
from saco.study.stages.model_cache import load_model
from saco.study.stages.prompts import fetch_dataset

Check = tuple[str, Callable[[], object]]  # a name, and a function that raises SacoError or OSError on failure
NOT_DOWNLOADED = "not downloaded. Run saco doctor --fetch with internet access, or name a local copy in the config."
TEXT_ENCODER_FILES = ("config.json", "*.json", "*.model", "*.safetensors")
LLM_FILES = ("config.json", "*.json", "*.txt", "*.model", "*.safetensors")
INCEPTION_FILE_NAME = "weights-inception-2015-12-05-6726825d.pth"
DISK_SPACE_FACTOR = 1.2  # the free space that is required, relative to the estimate
BYTES_PER_TRAINED_PARAMETER = 2


class HubRequirement(NamedTuple):
    """Files of a Hugging Face repository. `patterns` may have wildcards; only exact file names are verified."""

    repository: str
    patterns: Sequence[str]

    @property
    def name(self) -> str:
        return self.repository

    def verify(self, fetch: bool) -> None:
        try:
            if fetch:
                snapshot_download(self.repository, allow_patterns=list(self.patterns))
            for pattern in self.patterns:
                if "*" not in pattern and "." in pattern:
                    hf_hub_download(self.repository, pattern, local_files_only=True)
        except Exception as error:  # the hub client's errors share no base class
            raise SacoError(f"the download failed ({type(error).__name__})." if fetch else NOT_DOWNLOADED) from error


class PathRequirement(NamedTuple):
    """A local file or directory. `download` creates it, and is None if the user must supply it."""

    path: Path
    download: Callable[[], object] | None = None

    @property
    def name(self) -> str:
        return str(self.path)

    def verify(self, fetch: bool) -> None:
        if fetch and self.download and not self.path.exists():
            self.download()
        if not self.path.exists():
            raise SacoError(NOT_DOWNLOADED if self.download else "not found.")


Requirement = HubRequirement | PathRequirement


def _list_backbone_files(backbone: BackboneConfig) -> Iterator[Requirement]:
    if backbone.source is None:
        return
    if directory := find_model_directory(backbone.source):
        spec = locate_model(directory)[0]
        yield PathRequirement(directory / spec.transformer_file)
        yield PathRequirement(find_vae(directory, spec.vae_file))
        default_encoder = find_text_encoder(directory, spec.text_encoder)
    else:
        spec = RELEASED_MODELS[backbone.source.lower()]
        yield HubRequirement(HUB_REPOSITORY, list_hub_files(spec))
        default_encoder = spec.text_encoder
    encoder = backbone.text_encoder or default_encoder
    yield PathRequirement(Path(encoder)) if Path(encoder).is_dir() else HubRequirement(encoder, TEXT_ENCODER_FILES)


def _list_scorer_files(plan: Plan) -> Iterator[Requirement]:
    """List the files of the CLIP models, the locally served LLM and VLM, the raters and FID's Inception."""
    scorers = plan.config.scorers
    clip_models = [(scorers.clip.model, scorers.clip.pretrained or "")]
    for judge in map(str, plan.get_labelling_judges()):
        if judge in CLIP_CLASSIFIER_MODELS:
            clip_models.append((CLIP_CLASSIFIER_MODELS[judge], "openai"))
    for architecture, pretrained in dict.fromkeys(clip_models):
        if repository := open_clip.get_pretrained_cfg(architecture, pretrained).get("hf_hub"):
            yield HubRequirement(repository.strip("/"), ["open_clip_model.safetensors"])
    for endpoint in plan.get_used_endpoints():
        if endpoint.url is None and not Path(endpoint.model).is_dir():
            yield HubRequirement(endpoint.model, LLM_FILES)
    for rater in scorers.raters.values():
        for file in rater.resolve_plugin().list_model_files():
            yield PathRequirement(file) if isinstance(file, Path) else HubRequirement(file.repository, file.files)
        if rater.pins:
            marker_path = plan.get_environment_marker(rater.pins)
            yield PathRequirement(marker_path, partial(create_environment, rater.pins, marker_path))
    if scorers.fid == "inception" and scorers.inception_weights:
        yield PathRequirement(scorers.inception_weights)
    elif scorers.fid == "inception":
        cache_path = Path(torch.hub.get_dir()) / "checkpoints" / INCEPTION_FILE_NAME
        yield PathRequirement(cache_path, partial(Inception, None, torch.device("cpu")))


def _list_dataset_files(plan: Plan) -> Iterator[Requirement]:
    sets_by_dataset = {prompt_set.dataset: prompt_set for prompt_set in plan.all_sets.values()}
    for name, prompt_set in sets_by_dataset.items():
        dataset = prompt_set.spec
        for path in plan.get_data_paths(prompt_set):
            yield PathRequirement(path, None if dataset.path else partial(fetch_dataset, dataset.source, path))
        if plan.config.scorers.fid and dataset.pictures:
            yield PathRequirement(dataset.pictures)
        elif plan.config.scorers.fid and dataset.data_source.has_reference_images and dataset.data_source.download:
            print(f"note     The machine that starts the run downloads the reference images of {name}, for FID.")


def _list_file_checks(plan: Plan, fetch: bool) -> Iterator[Check]:
    for group in (_list_backbone_files(plan.config.backbone), _list_scorer_files(plan), _list_dataset_files(plan)):
        for requirement in group:
            yield requirement.name, partial(requirement.verify, fetch)


def _list_endpoint_checks(plan: Plan) -> Iterator[Check]:
    for endpoint in plan.get_used_endpoints():
        with_image = endpoint is plan.config.vlm
        yield f"a response from {endpoint.model}", partial(probe_endpoint, endpoint, plan.cache, with_image)


class BookImageCounts(NamedTuple):
    collection: int  # generated only up to the collection's last scale
    calibration: int  # generated in full


def _count_book_images(plan: Plan, task_name: str) -> BookImageCounts:
    task = plan.config.tasks[task_name]
    if task.together:  # it merges the books of other tasks
        collection_count = 0
    elif task.kind == "appearance":
        collection_count = task.book_images * 2 * task.pairs.prompts
    else:
        collection_count = task.book_images * (2 if task.twin else 1)
    if task_name not in plan.get_calibrated_tasks():
        return BookImageCounts(collection_count, 0)
    return BookImageCounts(collection_count, task.calibration.total_images)


class ImageCost(NamedTuple):
    generation_seconds: float
    scoring_seconds: float
    token_bytes: float


def _measure_image_cost(plan: Plan, model: Model) -> ImageCost:
    """Time the second of two batches of vanilla images. The first includes loading and compilation."""
    scorer = load_scorer(plan.config.scorers, plan.config.backbone.device)

    def time_batch() -> ImageCost:
        start_time = time.perf_counter()
        generations = model.generate(["an image of a church"] * model.compute_batch_size(), decode=False)
        generation_end_time = time.perf_counter()
        scorer.clip.embed_images([model.decode(generation.tokens) for generation in generations])
        return ImageCost(
            generation_seconds=(generation_end_time - start_time) / len(generations),
            scoring_seconds=(time.perf_counter() - generation_end_time) / len(generations),
            token_bytes=sum(token_map.size for token_map in generations[0].tokens) / 8,
        )

    time_batch()
    return time_batch()


def _print_estimate(plan: Plan, model: Model) -> float:
    """Print the study's estimated time and storage, and return the storage in bytes."""
    cost = _measure_image_cost(plan, model)
    shards_by_name = {shard.name: shard for shards in plan.runs.values() for shard in shards}
    image_count = sum(shard.image_count for shard in shards_by_name.values())
    book_image_count, book_seconds = 0, 0.0
    for name, task in plan.config.tasks.items():
        counts = _count_book_images(plan, name)
        collection_fraction = estimate_flops(model.spec, task.collection.last_scale) / estimate_flops(model.spec)
        book_image_count += counts.collection + counts.calibration
        book_seconds += (counts.collection * collection_fraction + counts.calibration) * cost.generation_seconds
    trained_parameter_count = sum(
        plan.recipes[method].trained_values(model, plan.get_training_settings(task, method))
        for task, method in plan.get_trained_methods()
    )
    byte_count = image_count * cost.token_bytes + BYTES_PER_TRAINED_PARAMETER * trained_parameter_count
    seconds_per_image = cost.generation_seconds + cost.scoring_seconds
    hours = (image_count * seconds_per_image + book_seconds) / 3600
    print(
        f"estimate {image_count:,} images and {book_image_count:,} more for books, "
        f"at a measured {seconds_per_image:.3f} s per image:\n"
        f"         {byte_count / 1e9:.2f} GB, and {hours:.2f} hours for one job at a time, "
        "excluding fine-tuning and scorers other than CLIP."
    )
    return byte_count


def _check_disk_space(plan: Plan) -> None:
    required_bytes = DISK_SPACE_FACTOR * _print_estimate(plan, load_model(plan.config.backbone))
    results_directory = plan.config.results_dir.absolute()
    existing_directory = next(path for path in (results_directory, *results_directory.parents) if path.exists())
    free_bytes = shutil.disk_usage(existing_directory).free
    if free_bytes < required_bytes:
        raise SacoError(f"{required_bytes / 1e9:.1f} GB are required, and only {free_bytes / 1e9:.1f} GB are free.")


def _list_local_checks(plan: Plan) -> Iterator[Check]:
    """List the checks that run the model on this machine. Each depends on those before it."""
    requirements = plan.build_requirements().model_copy(update={"vlm": None})  # the endpoint checks cover the VLM
    yield from list_checks(requirements, plan.get_environment_markers(plan.all_sets.values()), plan.cache)
    if plan.config.generates_images:
        yield "disk space", partial(_check_disk_space, plan)


def _run_check_job(config_paths: Sequence[Path], profile: str) -> None:
    """Run the workflow's check rule through a Snakemake profile."""
    target = str(CHECK_FILE).format(run=f"doctor{secrets.token_hex(4)}")
    arguments = [target, "--profile", profile, "--retries", "0"]
    if config_paths:
        arguments += ["--configfile", *map(str, config_paths)]
    if subprocess.run(launch.build_command(arguments)).returncode:
        raise SacoError("the job failed. Its error is printed above.")


def _run_checks(checks: Iterable[Check], stop_on_failure: bool = False) -> bool:
    """Print one line per check, and return whether all passed."""
    all_passed = True
    for name, check in checks:
        try:
            check()
            print(f"ok       {name}", flush=True)
        except (SacoError, OSError) as error:
            print(f"MISSING  {name}: {error}", flush=True)
            all_passed = False
            if stop_on_failure:
                break
    return all_passed


def check_study(configfile: Sequence[Path], fetch: bool, profile: str | None) -> None:
    paths = [Path(launch.resolve_bundled_path(str(path))) for path in configfile]
    plan = Plan(validate_config(expand_config_directory(merge_with_defaults(*map(read_config_file, paths)), paths)))
    for notice in plan.notices:
        print(f"note     {notice}")
    has_files = _run_checks(_list_file_checks(plan, fetch))
    has_endpoints = _run_checks(_list_endpoint_checks(plan))
    if profile:
        node_check = "the GPU, weights and scorers on a node", partial(_run_check_job, configfile, profile)
        can_run = has_files and _run_checks([node_check])
    else:
        check_count = None if has_files else 1  # only the first check, of the device, needs no files
        can_run = _run_checks(islice(_list_local_checks(plan), check_count), stop_on_failure=True)
    if not (has_files and has_endpoints and can_run):
        message = "Some of the study's requirements are not met."
        if plan.config.model_job.gpu and not profile:
            message += " On a cluster, add --profile to check a node."
        raise SacoError(message)
