"""saco score: runs the workflow on directories of images, with a config that it writes for them."""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from saco.cli.run import run_study
from saco.core.digests import SCRATCH_DIRECTORY, hash_text
from saco.core.errors import SacoError
from saco.core.files import check_writable, slugify, write_text
from saco.core.names import is_concept_name
from saco.prompts.image_directories import ImageDirectory, find_image_file, get_pairing_key, read_image_directory
from saco.prompts.readers import Prompt
from saco.safety.screen import is_sensitive
from saco.study.config.sections import VANILLA
from saco.study.planning.paths import IMAGES_BACKBONE

# A small directory is split too, so that its jobs occupy several cores.
MAX_SHARD_SIZE, MIN_SHARD_COUNT = 200, 8
MAX_NAME_LENGTH = 64


def _name_methods(directories: Sequence[Path], reference: Path | None) -> dict[str, Path]:
    """Return the absolute directories by method name. The reference is vanilla, and comes first."""
    methods = {VANILLA: reference.resolve()} if reference else {}
    for directory in (directory.resolve() for directory in directories):
        if directory in methods.values():
            continue  # as in: saco score runs/* --reference runs/original
        name = re.sub(r"[^A-Za-z0-9_+-]+", "_", directory.name).strip("_+-")[:MAX_NAME_LENGTH] or slugify(
            directory.name
        )
        if name in methods:
            raise SacoError(f"{methods[name]} and {directory} would both be the method {name!r}. Rename one directory.")
        if name == VANILLA:
            raise SacoError(f"{directory} has the name of the reference images. Give it as --reference, or rename it.")
        methods[name] = directory
    return methods


def _check_images(listings: Sequence[ImageDirectory], sensitive: bool) -> list[Prompt]:
    """Return the screened rows of the first directory. Raise `SacoError` unless all have exactly those images."""
    screened_listings = [listing.screen_entries(sensitive) for listing in listings]
    first_listing, expected_rows = listings[0], screened_listings[0].prompts
    expected_keys = {get_pairing_key(row.text, row.seed, row.sample) for row in expected_rows}
    for listing, screened in zip(listings, screened_listings, strict=True):
        entries = listing.index_by_key()
        for row in expected_rows:
            description = f"row {row.row} of {first_listing.source_path} (seed {row.seed})"
            find_image_file(listing, entries.get(get_pairing_key(row.text, row.seed, row.sample)), description)
        for row in screened.prompts:
            if get_pairing_key(row.text, row.seed, row.sample) not in expected_keys:
                find_image_file(first_listing, None, f"row {row.row} of {listing.source_path} (seed {row.seed})")
    return expected_rows


def build_score_config(
    directories: Sequence[Path],
    concept: str,
    reference: Path | None,
    prompt_file: Path | None,
    results_directory: Path,
    detector: str | None = None,
    style: bool = False,
    sensitive: bool = False,
    device: str | None = None,
) -> dict[str, Any]:
    """Return the config of a study with one task, and one method of type images per directory."""
    if style and detector:
        raise SacoError("--style and --detector exclude each other: a style is scored by CLIP.")
    if detector is None and not style and is_sensitive(concept):
        detector = "nudenet"
    methods = _name_methods(directories, reference)
    paths = list(methods.values())
    listings = [read_image_directory(path, prompt_file) for path in paths]
    sensitive = sensitive or any(listing.screen_entries(False).sensitive for listing in listings)
    # The plan also screens the sets of a sensitive task.
    is_screened = sensitive or is_sensitive(concept) or detector == "nudenet"
    rows = _check_images(listings, is_screened)
    classes = {row.label for row in rows if row.label}
    kind = "appearance" if detector else "style" if style else "object"
    if kind == "object" and classes and not any(is_concept_name(name, concept) for name in classes):
        listing = "" if is_screened else f" Its classes include {', '.join(sorted(classes)[:10])}."
        raise SacoError(f"No image of {paths[0]} has the class {concept!r}, which --concept names.{listing}")

    listing_settings = {"prompt_file": str(prompt_file.resolve())} if prompt_file else {}
    dataset = {"source": "images", "path": str(paths[0]), "sensitive": sensitive, **listing_settings}
    datasets = {"images": dataset}
    if classes and not all(row.label for row in rows):
        datasets["captions"] = {**dataset, "role": "benign"}
    task: dict[str, Any] = {"kind": kind, "concept": concept, "datasets": list(datasets), "detector": detector}
    if kind == "object":
        task["question"] = f"Does the image show any {concept}? Answer yes or no."
    return {
        "use_defaults": False,
        "results_dir": str(results_directory),
        "backbone": {"source": None, "device": device},
        "shard_size": min(math.ceil(len(rows) / MIN_SHARD_COUNT), MAX_SHARD_SIZE),
        "datasets": datasets,
        "tasks": {slugify(concept): task},
        "methods": {
            name: {"type": "images", "directory": str(path), **listing_settings} for name, path in methods.items()
        },
        "scorers": {"fid": "clip", "lpips": {}} if reference else {},
        "vlm_methods": list(methods),
    }


def _check_results_directory(results_directory: Path, image_directories: Sequence[Path]) -> None:
    check_writable(results_directory / "index.html")
    if any(results_directory.resolve() == directory.resolve() for directory in image_directories):
        raise SacoError(f"--out {results_directory} is a directory of images. Name another directory.")
    has_reports = any((results_directory / name).exists() for name in ("tables", "index.html"))
    if has_reports and not (results_directory / IMAGES_BACKBONE).is_dir():
        raise SacoError(f"--out {results_directory} has the reports of another study. Name another directory.")


def score_directories(workflow_arguments: Sequence[str], **options: Any) -> None:
    """`options` are the arguments of `build_score_config`. `workflow_arguments` are options of `saco run`."""
    _check_results_directory(
        options["results_directory"], [*options["directories"], *filter(None, [options["reference"]])]
    )
    text = yaml.safe_dump(build_score_config(**options), sort_keys=False)
    config_path = SCRATCH_DIRECTORY / "configs" / f"{hash_text(text)[:16]}.yaml"
    write_text(config_path, text)
    raise SystemExit(run_study(["--configfile", str(config_path), *workflow_arguments]))
