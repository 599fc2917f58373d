"""Exports the images of one task and method as PNG files, with a CSV of their prompts, scores and verdicts."""

from pathlib import Path

import pandas as pd

from saco.core.batches import create_progress_bar
from saco.core.errors import SacoError
from saco.core.files import check_writable, write_atomically, write_text
from saco.engine.model import Model
from saco.report.formats import format_csv
from saco.report.result_images import ImageReader, find_image_lists, get_task_name
from saco.study.evaluation.image_lists import (
    FAILURE_VERDICTS,
    decode_listed_images,
    read_image_list,
    select_stored_rows,
)

CSV_FILE_NAME = "images.csv"
LEADING_COLUMNS = ["file", "verdict", "prompt", "seed", "task", "method", "dataset", "target"]


def _find_image_list(results: Path, task: str, backbone: str | None) -> Path:
    paths = find_image_lists(results, backbone)
    matches = [path for path in paths if get_task_name(path).lower() == task.lower()]
    if not matches:
        tasks = ", ".join(dict.fromkeys(map(get_task_name, paths)))
        raise SacoError(f"The study has no task {task!r}. Choose from {tasks}, or build its summary with saco run.")
    if len(matches) > 1:
        raise SacoError(
            f"Give --backbone: {task} has results on {', '.join(path.parents[1].name for path in matches)}."
        )
    return matches[0]


def _resolve_method_name(method: str, available_methods: list[str]) -> str:
    """Prefer an exact match, and otherwise ignore case."""
    if method in available_methods:
        return method
    for name in available_methods:
        if name.lower() == method.lower():
            return name
    raise SacoError(f"The task has no method {method!r}. Choose from {', '.join(available_methods)}.")


def _save_images(model: Model, list_path: Path, rows: pd.DataFrame, output_directory: Path) -> dict[int, str]:
    """Decode and save the stored images of `rows`, and return their file names by row label."""
    file_names = {}
    try:
        with create_progress_bar(len(rows), "Exporting") as progress_bar:
            for label, image in decode_listed_images(model, list_path, rows):
                file_names[label] = f"{rows.set[label]}-{rows['index'][label]:05}.png"
                with write_atomically(output_directory / file_names[label], durable=False) as temporary_path:
                    image.save(temporary_path)
                progress_bar.update()
    except SacoError:
        for name in file_names.values():  # a partial export would block the retry, which needs an empty directory
            (output_directory / name).unlink()
        raise
    return file_names


def export_images(
    results: Path,
    task: str,
    method: str,
    failures_only: bool,
    output_directory: Path,
    backbone: str | None = None,
    model_source: str | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Write the images and their CSV to `output_directory`, which must be empty, and return the CSV's rows.

    `model_source` overrides the model's location in the study's records.
    """
    check_writable(output_directory / CSV_FILE_NAME)
    if output_directory.exists() and any(output_directory.iterdir()):
        raise SacoError(f"--out {output_directory} is not empty. Name a new or empty directory.")
    list_path = _find_image_list(results, task, backbone)
    image_list = read_image_list(list_path)
    rows = image_list[image_list.method == _resolve_method_name(method, list(image_list.method.unique()))]
    if failures_only:
        rows = rows[rows.verdict.isin(FAILURE_VERDICTS)]
    file_names = {}
    if len(select_stored_rows(rows)):
        model = ImageReader(model_source, device).load_model(image_list)
        file_names = _save_images(model, list_path, rows, output_directory)
    if len(rows):
        rows = rows.dropna(axis=1, how="all")
    rows = rows.assign(file=pd.Series(file_names, dtype=object), task=get_task_name(list_path))
    rows = rows[list(dict.fromkeys([*LEADING_COLUMNS, *rows]))]
    write_text(output_directory / CSV_FILE_NAME, format_csv(rows))
    return rows
