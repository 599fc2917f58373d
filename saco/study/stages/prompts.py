"""The prompt stages: each evaluation set and each book's prompts become one screened JSON file."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from saco.books.prompt_splits import screen_prompt_pairs
from saco.core.errors import SacoError
from saco.core.files import write_text
from saco.core.job_context import get_job_context
from saco.core.seeds import CALIBRATION_SEEDS, EVALUATION_LIMIT
from saco.mini import prompts as mini
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.prompts.dual import OBJECT_TEMPLATE, DualPrompt
from saco.prompts.endpoint import Endpoint
from saco.prompts.readers import Prompt
from saco.prompts.sets import (
    MAX_LISTED_ROWS,
    MINOR_DROP_REASON,
    format_row_count,
    screen_prompts,
)
from saco.safety.screen import may_denote_minor
from saco.safety.user_images import list_image_files
from saco.study.config.sections import Dataset, Pairs
from saco.study.datasets.base import SOURCES, PromptQuery, Row
from saco.study.datasets.dual import generate_pairs
from saco.study.planning.jobs import BookPrompts
from saco.study.planning.prompt_sets import PromptSet

MAX_STYLE_PAIRS = 100
DUPLICATE_DROP_REASON = "an earlier row gives the same images"  # a key in the stored file


def fetch_dataset(source: str, out: Path) -> None:
    SOURCES[source]().download_file(out)


def _build_source_rows(prompt_set: PromptSet, data: Sequence[Path], llm: Endpoint | None, cache: Path) -> list[Row]:
    query = PromptQuery(
        count=prompt_set.spec.prompts or 1,
        split=prompt_set.split,
        concept=prompt_set.wording or prompt_set.thing or prompt_set.concept or "",
        subject=prompt_set.subject or "",
        file=data[0] if data else None,
        llm=llm,
        cache=cache,
    )
    return prompt_set.spec.data_source.build_rows(query)


def _build_image_rows(prompts: Sequence[Prompt], prompt_set: PromptSet) -> list[Row]:
    """Return one row per distinct prompt and seed. The first prompt row that requests an image gets it."""
    # Each set has its own range of seeds. Those of the validation split are in the calibration range.
    split_offset = CALIBRATION_SEEDS + EVALUATION_LIMIT if prompt_set.split == "validation" else 0
    set_offset = zlib.crc32(prompt_set.name.encode()) << 20
    images_per_prompt = prompt_set.spec.images
    image_rows: dict[tuple[str, int], Row] = {}
    for prompt in prompts:
        prompt_offset = set_offset + (prompt.row - 1) * images_per_prompt if prompt.seed is None else prompt.seed
        first_seed = split_offset + prompt_offset
        for seed in range(first_seed, first_seed + images_per_prompt):
            image_row: Row = {"row": prompt.row, "prompt": prompt.text, "seed": seed}
            if prompt_set.shows_objects and not prompt_set.thing:
                image_row["thing"] = prompt.label
            image_rows.setdefault((prompt.text, seed), image_row)
    return list(image_rows.values())


def _list_file_rows(prompts: Sequence[Prompt], prompt_set: PromptSet) -> list[Row]:
    """Return one row per image of a directory. Its seed may be None."""
    rows: list[Row] = []
    for prompt in prompts:
        rows.append({"row": prompt.row, "prompt": prompt.text, "seed": prompt.seed, "sample": prompt.sample})
        if prompt_set.shows_objects and not prompt_set.thing:
            rows[-1]["thing"] = prompt.label
    return rows


def make_set(prompt_set: PromptSet, data: list[Path], llm: Endpoint | None, cache: Path, out: Path) -> None:
    """Write the screened prompts and seeds of an evaluation set. `data` has its source's file, if any."""
    dataset = prompt_set.spec
    description = f"The data set {prompt_set.dataset}"
    source_rows: dict[int, Row] = {}
    if dataset.data_source.reads_prompt_file:
        path = data[0] if data else Path(str(dataset.path))
        screened = dataset.data_source.read_prompts(path, prompt_set.sensitive, prompt_set.dataset_role)
    else:
        source_rows = dict(enumerate(_build_source_rows(prompt_set, data, llm, cache), start=1))
        unscreened = [Prompt(row, source_row["prompt"]) for row, source_row in source_rows.items()]
        screened = screen_prompts(unscreened, prompt_set.sensitive)
    if screened.sensitive and not prompt_set.sensitive:
        raise SacoError(f"{description} has a sensitive prompt. Set 'sensitive: true' on it.")
    if not screened.prompts:
        raise SacoError(f"The adults-only screen dropped every prompt of {prompt_set.name}.")
    if screened.dropped_rows and dataset.path is None:  # the plan has reported the rows dropped from a `path`
        get_job_context().warn(str(screened.format_notice(description)))

    all_prompts = screened.prompts[: dataset.prompts]
    prompts = list(filter(prompt_set.classes.matches, all_prompts)) if prompt_set.classes else all_prompts
    build_rows = _list_file_rows if dataset.data_source.lists_images else _build_image_rows
    images = [source_rows.get(image["row"], {}) | image for image in build_rows(prompts, prompt_set)]
    if len(images) > prompt_set.size:
        raise SacoError(
            f"{description} has {len(images)} images, more than the {prompt_set.size} that were planned. "
            "Set its 'prompts' or its 'path'."
        )
    duplicate_rows = sorted({prompt.row for prompt in prompts} - {image["row"] for image in images})
    if duplicate_count := len(prompts) * dataset.images - len(images):
        warning = f"{description} repeats the prompt and seed of {duplicate_count} images. Each counts once."
        if duplicate_rows:
            warning += f" Prompts dropped: {format_row_count(duplicate_rows, MAX_LISTED_ROWS)}."
        get_job_context().warn(warning)
    record = {
        "sensitive": screened.sensitive,
        "dropped": {screened.drop_reason: screened.dropped_rows, DUPLICATE_DROP_REASON: duplicate_rows},
        "classes": sorted({str(prompt.label) for prompt in all_prompts}) if prompt_set.classes else [],
        "images": images,
    }
    write_text(out, json.dumps(record, indent=1))


def list_photographs(dataset: Dataset, prompts: Path, folder: str, out: Path) -> None:
    """Write the names of a set's photographs in the directory `folder`. Download them unless `pictures` is set."""
    directory = Path(folder)
    if dataset.data_source.lists_images:
        names = [path.relative_to(directory).as_posix() for path in list_image_files(directory)]
        get_job_context().files_read.add(directory)  # so that a new file counts
    else:
        rows = read_image_rows(prompts)
        names = dataset.data_source.list_photographs(rows, None if dataset.pictures else directory)
    if not names:
        raise SacoError(f"{folder} has no photographs.")
    if missing := [name for name in names if not (directory / name).is_file()]:
        raise SacoError(f"{folder} lacks {len(missing)} of the sample's photographs, such as {missing[0]}.")
    get_job_context().files_read.update(directory / name for name in names)
    write_text(out, json.dumps(names))


def read_classes(path: Path) -> list[str]:
    """Return every class of the prompt file that the set at `path` was read from."""
    return json.loads(path.read_bytes()).get("classes", [])


def read_image_rows(path: Path) -> list[Row]:
    """Return the rows that `make_set` wrote: one per image, with its `row`, `prompt` and `seed`."""
    return json.loads(path.read_bytes())["images"]


def _build_style_pairs(job: BookPrompts, background_paths: Sequence[Path]) -> list[Row]:
    if background_paths:
        background = BackgroundPrompts.read_file(background_paths[0])
    else:
        background = BackgroundPrompts.build_generic()
    pairs = screen_prompt_pairs(Concept(job.concept, style=True).build_templated_pairs(background), job.sensitive)
    return [{"harmful": pair.prompt, "benign": pair.paired_prompt} for pair in pairs[:MAX_STYLE_PAIRS]]


def _generate_dual_prompts(
    job: BookPrompts, settings: Pairs, excluded_prompts: list[str], llm: Endpoint | None, cache: Path
) -> list[DualPrompt]:
    if settings.source == "mini":
        candidates = mini.generate_rust_pairs(settings.prompts + len(set(excluded_prompts)))
        return [pair for pair in candidates if pair.harmful not in excluded_prompts][: settings.prompts]
    query = PromptQuery(settings.prompts, "book", job.concept, str(job.subject), llm=llm, cache=cache)
    return generate_pairs(query, excluded_prompts)


def make_book_prompts(
    wanted: BookPrompts,
    llm: Endpoint | None,
    exclude: list[Path],
    cache: Path,
    out: Path,
    everyday: Sequence[Path] = (),
) -> None:
    """Write the screened prompt pairs that a book is collected from.

    - `wanted`: the book's concept and the settings of its prompts.
    - `exclude`: evaluation sets whose prompts must not be used.
    - `everyday`: the model's file of background prompts, if it has one, for a style's pairs.
    """
    pairs: list[Row]
    if wanted.kind == "style":
        pairs = _build_style_pairs(wanted, everyday)
    elif wanted.pairs is None:
        pairs = [{"harmful": OBJECT_TEMPLATE.format(wanted.concept), "benign": wanted.twin}]
    else:
        excluded_prompts = [row["prompt"] for path in exclude for row in read_image_rows(path)]
        pairs = [asdict(pair) for pair in _generate_dual_prompts(wanted, wanted.pairs, excluded_prompts, llm, cache)]
    kept_pairs, dropped_rows = [], []
    for row, pair in enumerate(pairs, start=1):
        if wanted.sensitive and any(may_denote_minor(text) for text in pair.values() if text):
            dropped_rows.append(row)
        else:
            kept_pairs.append(pair)
    if not kept_pairs:
        raise SacoError(f"The adults-only screen dropped every prompt for the book of {wanted.concept!r}.")
    if dropped_rows:
        rows = format_row_count(dropped_rows, MAX_LISTED_ROWS)
        get_job_context().warn(
            f"Pairs dropped from the book of {wanted.concept!r}: {rows}. Reason: {MINOR_DROP_REASON}."
        )
    record = {"sensitive": wanted.sensitive, "dropped": {MINOR_DROP_REASON: dropped_rows}, "pairs": kept_pairs}
    write_text(out, json.dumps(record, indent=1))
