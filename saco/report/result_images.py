"""Finds a study's image lists, and reads their images from token maps or from users' files."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from saco.books.overlays import join_images, outline_region, tint_logit_map
from saco.censor import censor
from saco.core.errors import SacoError, SafetyError
from saco.engine.loading import load
from saco.engine.model import Model
from saco.study.evaluation.image_lists import decode_listed_images, find_packed_images, read_image_list
from saco.study.stages.image_sources import hash_pixels, read_pixels

IMAGE_LIST_SUFFIX = ".images.parquet"


def get_task_name(list_path: Path) -> str:
    return list_path.name.removesuffix(IMAGE_LIST_SUFFIX)


def find_image_lists(results: Path, backbone: str | None) -> list[Path]:
    """Return the image list of each summarized task. Raise `SacoError` if there is none."""
    paths = sorted(results.glob(f"*/summaries/*{IMAGE_LIST_SUFFIX}"))
    if not paths:
        raise SacoError(
            f"{results} has no finished study of this version. Run it with saco run, or name its directory."
        )
    backbones = dict.fromkeys(path.parents[1].name for path in paths)
    if backbone not in (None, *backbones):
        raise SacoError(f"{results} has no finished study on {backbone!r}. Choose from {', '.join(backbones)}.")
    return [path for path in paths if backbone in (None, path.parents[1].name)]


class ImageReader:
    """`model_source` overrides the model's location in the study's records. A `row` is an image list of one row."""

    def __init__(self, model_source: str | None, device: str | None) -> None:
        self._model_source, self._device = model_source, device
        self._load = cache(load)
        self.read_list = cache(read_image_list)

    def load_model(self, image_list: pd.DataFrame) -> Model:
        recorded = image_list.attrs["drawn_by"]
        return self._load(
            self._model_source or recorded["source"], device=self._device, precision=recorded["precision"]
        )

    def read_image(self, list_path: Path, row: pd.DataFrame) -> Image.Image:
        fields = row.iloc[0]
        description = f"Image {fields['index']} of {fields['set']} under {fields.method}"
        if fields.sensitive:
            raise SafetyError(f"Refused: {description} is sensitive, so only its scores are available.")
        if fields.withheld:
            raise SacoError(f"{description} was withheld.")
        if directory := row.attrs.get("directories", {}).get(fields.method):
            path = Path(directory, fields.source_file)
            pixels = read_pixels(path)
            # Beside a generated vanilla, an identical file has the digest of that image's tokens.
            is_comparable = row.attrs["drawn_by"]["source"] is None or fields.changed
            if is_comparable and hash_pixels(pixels) != fields.digest:
                raise SacoError(f"{path} has changed since it was scored. Score its directory again.")
            return censor(Image.fromarray(pixels), sensitive=False)[0]
        [(_, image)] = decode_listed_images(self.load_model(row), list_path, row)
        return image

    def render_comparison(self, list_path: Path, row: pd.DataFrame, baseline_row: pd.DataFrame) -> Image.Image:
        baseline = self.read_image(list_path, baseline_row)
        panels = [baseline]
        if row.method.iloc[0] not in row.attrs.get("directories", {}):
            [(_, _, packed_image)] = find_packed_images(list_path, row)
            if packed_image.gate_map is not None:
                tinted = tint_logit_map(baseline, packed_image.gate_map)
                panels.append(outline_region(tinted, np.asarray(packed_image.region)))
        is_withheld = row.withheld.iloc[0]
        panels.append(Image.new("RGB", baseline.size, "gray") if is_withheld else self.read_image(list_path, row))
        return join_images(panels)
