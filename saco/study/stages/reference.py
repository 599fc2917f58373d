"""The reference stage: features of the real images that FID compares with."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from saco.core import stored
from saco.core.batches import batched
from saco.core.images import RgbImage
from saco.core.job_context import get_job_context
from saco.study.config.sections import Scorers
from saco.study.datasets.base import PromptQuery
from saco.study.planning.prompt_sets import PromptSet
from saco.study.stages.image_scorer import load_scorer
from saco.study.stages.image_sources import read_pixels

BATCH_SIZE = 20


def _read_photographs(directory: Path, names: list[str]) -> Iterator[RgbImage]:
    for name in names:
        get_job_context().files_read.add(directory / name)
        yield read_pixels(directory / name)


def compute_reference_features(
    prompt_set: PromptSet, listing: list[Path], folder: str, scorers: Scorers, device: str | None, out: Path
) -> None:
    """`listing` has the file that names the photographs in `folder`. If it is empty, the source renders the images."""
    scorer = load_scorer(scorers, device)
    if listing:
        images = _read_photographs(Path(folder), json.loads(listing[0].read_bytes()))
    else:
        images = prompt_set.spec.data_source.render_reference_images(
            PromptQuery(prompt_set.spec.prompts or 1, prompt_set.split)
        )
    features = np.concatenate([scorer.extract_fid_features(batch) for batch in batched(images, BATCH_SIZE)])
    stored.write_container(out, "FID reference", {}, {"features": features})
