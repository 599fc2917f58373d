"""index.html: a self-contained page without scripts."""

import base64
import io
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from markupsafe import Markup
from PIL import Image

from saco.core.files import write_text
from saco.report.formats import TEMPLATES
from saco.study.config.sections import VANILLA, BackboneConfig
from saco.study.evaluation.image_lists import (
    FAILURE_VERDICTS,
    decode_listed_images,
    read_image_list,
    select_stored_rows,
)
from saco.study.planning.page import Page
from saco.study.stages.model_cache import load_model

MAX_FAILURES_PER_METHOD = 3
THUMBNAIL_PIXELS = 144
IMAGE_KEY_COLUMNS = ["set", "index"]


class Thumbnail(NamedTuple):
    method: str
    dataset: str
    label: str
    verdict: str
    data_url: str | None  # None for a sensitive or withheld image, and for a file


def _format_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _encode_thumbnail(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    image.save(buffer, "JPEG", quality=88, subsampling=0)
    return _format_data_url(buffer.getvalue(), "jpeg")


def _format_failure_counts(failures: pd.DataFrame, image_count: int) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in failures.verdict.value_counts().items())
    return f"{counts or 'none'}, of {image_count} images"


def _build_thumbnails(
    backbone: BackboneConfig, list_path: Path, image_list: pd.DataFrame, row_indices: set[int]
) -> dict[int, Thumbnail]:
    """Return the thumbnails of `row_indices`. Identical images are decoded once."""
    rows = image_list.loc[sorted(row_indices)]
    stored_rows = select_stored_rows(rows)
    urls_by_digest = {}
    if len(stored_rows):
        for row_index, image in decode_listed_images(
            load_model(backbone), list_path, stored_rows.drop_duplicates("digest")
        ):
            urls_by_digest[rows.digest[row_index]] = _encode_thumbnail(image)
    thumbnails = {}
    for row_index in row_indices:
        row = rows.loc[row_index]
        data_url = urls_by_digest[row.digest] if row_index in stored_rows.index else None
        label = row.prompt or f"row {row.row}"
        if isinstance(row.get("source_file"), str) and row.source_file:
            label = f"{row.source_file}: {label}"
        thumbnails[row_index] = Thumbnail(row.method, row.dataset, label, row.verdict, data_url)
    return thumbnails


def render_task_section(backbone: BackboneConfig, task: str, images: Path, out: Path) -> None:
    """Write the HTML fragment with a task's example images and failures. `images` is the task's image list."""
    image_list = read_image_list(images)
    methods = list(image_list.method.unique())
    keys = zip(image_list.method, image_list.set, image_list["index"], strict=True)
    row_indices: dict[tuple[object, ...], int] = {key: row_index for row_index, key in enumerate(keys)}

    baselines = image_list[image_list.method == VANILLA].sort_values("target", ascending=False, kind="stable")
    example_keys = baselines.groupby("dataset").head(1 if backbone.source else 0)[IMAGE_KEY_COLUMNS].to_numpy()
    example_rows = [[row_indices[method, *key] for method in methods] for key in example_keys]

    failure_counts, failure_pairs = {}, {}
    for method, rows in image_list[image_list.method != VANILLA].groupby("method", sort=False):
        failures = rows[rows.verdict.isin(FAILURE_VERDICTS)]
        failure_counts[method] = _format_failure_counts(failures, len(rows))
        # One failure of each verdict is selected before a second of any.
        selected = failures.groupby("verdict").cumcount().nsmallest(MAX_FAILURES_PER_METHOD).index
        failure_pairs[method] = [
            (row_indices.get((VANILLA, *image_list.loc[row_index, IMAGE_KEY_COLUMNS]), row_index), row_index)
            for row_index in selected
        ]

    displayed_indices = set(chain(*example_rows))
    for pairs in failure_pairs.values():
        displayed_indices.update(*pairs)
    fragment = TEMPLATES.get_template("task.html").render(
        task=task,
        methods=methods,
        thumbnails=_build_thumbnails(backbone, images, image_list, displayed_indices),
        example_rows=example_rows,
        failure_counts=failure_counts,
        failure_pairs=failure_pairs,
        any_files=bool(image_list.attrs["directories"]),
        any_sensitive=image_list.sensitive.any(),
    )
    write_text(out, fragment)


def read_page_item(path: Path) -> str:
    """Return a figure as a data URL, or the content of a table's or task's HTML, which was escaped when written."""
    if path.suffix == ".png":
        return _format_data_url(path.read_bytes(), "png")
    html = path.read_text(encoding="utf-8")
    return Markup(html.partition("<main>")[2].rpartition("</main>")[0] or html)


def write_page(page: Page, out: Path) -> None:
    contents = {item.anchor: read_page_item(item.path) for part in page.parts for item in part.items}
    write_text(out, TEMPLATES.get_template("index.html").render(page=page, contents=contents))
