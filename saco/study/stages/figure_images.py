"""Produces the images of a gallery. They exist only in memory until `censor` has processed them."""

import json
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from saco.censor import censor
from saco.core.seeds import BOOK_SEEDS
from saco.scorers.plugins import load_detector
from saco.study.config.cache_keys import find_paths
from saco.study.config.sections import BackboneConfig
from saco.study.planning.figures import GalleryCell, GalleryLine
from saco.study.stages.generate import load_stored_images
from saco.study.stages.method_building import build_method
from saco.study.stages.model_cache import load_model
from saco.study.token_maps import ImageKey

WITHHELD = "withheld"
THUMBNAIL_SIZE = (256, 256)
CellIndex = tuple[int, str]  # the line's index and the column's title


@dataclass(frozen=True)
class LinePrompt:
    """The prompt and seed of a gallery line, with the label that the figure may print."""

    line: GalleryLine
    label: str
    prompts: dict[str, str]  # by side: "harmful" or "benign"
    seed: int
    key: ImageKey | None = None  # set if the line shows one of the study's images


class _CellRequest(NamedTuple):
    prompt: str
    seed: int
    detector: str | None


class _CellImage(NamedTuple):
    content: Image.Image | str  # an image that may be saved, or the text that replaces it
    is_censored: bool


def resolve_line_prompt(line: GalleryLine) -> LinePrompt | None:
    """Return the line's prompt, or None if its file has too few prompts."""
    if line.file is None:
        return LinePrompt(line, str(line.prompt), {"harmful": str(line.prompt)}, seed=0)
    record = json.loads(line.file.read_bytes())
    if "pairs" in record:
        if line.position >= len(record["pairs"]):
            return None
        pair = record["pairs"][line.position]
        return LinePrompt(line, pair["harmful"], pair, BOOK_SEEDS + line.position)
    first_index_by_row: dict[int, int] = {}
    for index, image_row in enumerate(record["images"]):
        first_index_by_row.setdefault(image_row["row"], index)
    if line.position >= len(first_index_by_row):
        return None
    row, index = sorted(first_index_by_row.items())[line.position]
    image_row = record["images"][index]
    label = image_row["prompt"] if line.show_text else f"row {row}"
    return LinePrompt(line, label, {"harmful": image_row["prompt"]}, image_row["seed"], (line.file.stem, index))


def _censor_cell(image: Image.Image | None, sensitive: bool, detector: str | None) -> _CellImage:
    if image is None:
        return _CellImage(WITHHELD, is_censored=False)
    safe_image, is_censored = censor(image, sensitive, [load_detector(detector)] if detector else [])
    safe_image.thumbnail(THUMBNAIL_SIZE)
    return _CellImage(safe_image, is_censored)


def _generate_cells(
    backbone: BackboneConfig, cell_json: str, sensitive: bool, requests: tuple[_CellRequest, ...]
) -> list[_CellImage]:
    method = build_method(GalleryCell.model_validate_json(cell_json).method, backbone)
    prompts = [request.prompt for request in requests]
    seeds = [request.seed for request in requests]
    generations = load_model(backbone).generate(prompts, seeds, method, sensitive=sensitive)
    return [
        _censor_cell(generation.image, generation.sensitive_prompt, request.detector)
        for generation, request in zip(generations, requests, strict=True)
    ]


_generate_cells_cached = lru_cache(maxsize=64)(_generate_cells)  # several figures show the same batch


def _decode_stored_cells(backbone: BackboneConfig, line_prompts: list[LinePrompt]) -> dict[CellIndex, _CellImage]:
    """Return the cells whose images the study has stored and scored. Each column's shards are read once."""
    model = load_model(backbone)
    prompts_by_shards: dict[tuple[Path, ...], dict[CellIndex, LinePrompt]] = defaultdict(dict)
    for line_index, line_prompt in enumerate(line_prompts):
        for column, paths in line_prompt.line.stored.items():
            prompts_by_shards[tuple(paths)][line_index, column] = line_prompt
    cells = {}
    for shard_paths, prompts_by_cell in prompts_by_shards.items():
        stored_images = load_stored_images(model, shard_paths)
        for cell_index, line_prompt in prompts_by_cell.items():
            if line_prompt.key is None or line_prompt.key not in stored_images:
                continue
            stored_image = stored_images[line_prompt.key]
            image = Image.fromarray(model.decode(stored_image.tokens)) if stored_image.packed else None
            cells[cell_index] = _censor_cell(image, line_prompt.line.sensitive, line_prompt.line.detector)
    return cells


def render_gallery_images(
    backbone: BackboneConfig, line_prompts: list[LinePrompt]
) -> tuple[dict[CellIndex, Image.Image | str], bool]:
    """Return each cell's thumbnail, or `WITHHELD`, and whether any image was censored.

    Stored images are decoded, and the others are generated in one batch per method.
    """
    cells = _decode_stored_cells(backbone, line_prompts)
    batches: dict[tuple[str, bool], dict[CellIndex, _CellRequest]] = defaultdict(dict)
    for line_index, line_prompt in enumerate(line_prompts):
        line = line_prompt.line
        for column, cell in line.cells.items():
            if (line_index, column) not in cells:
                request = _CellRequest(line_prompt.prompts[cell.side], line_prompt.seed, line.detector)
                batches[cell.model_dump_json(), line.sensitive][line_index, column] = request
    for (cell_json, sensitive), requests in batches.items():
        # A method that reads files bypasses the cache, because each job must record the files that a plug-in reads.
        reads_files = any(find_paths(part.config) for part in GalleryCell.model_validate_json(cell_json).method.parts)
        generate_cells = _generate_cells if reads_files else _generate_cells_cached
        images = generate_cells(backbone, cell_json, sensitive, tuple(requests.values()))
        cells.update(zip(requests, images, strict=True))
    contents = {cell_index: cell_image.content for cell_index, cell_image in cells.items()}
    return contents, any(cell_image.is_censored for cell_image in cells.values())
