"""Outputs of removal methods on which ground truth is compared with CLIP ViT-L/14."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw

import saco
from saco.books.settings import CollectionSettings, EditingSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.core.batches import batched
from saco.core.images import RgbImage
from saco.engine.model import Model
from saco.methods.finetuning import evar
from saco.methods.scale_erasure import Selection
from saco.methods.training import Training
from saco.mini.captions import PLACE_WORDS, add_article
from saco.mini.truth import GroundTruth
from saco.prompts.concept import Concept
from saco.scorers.clip import Clip

FIRST_SEED = 2**56
BOOK_IMAGE_COUNT = 42
SHEET_COLUMN_COUNT, TILE_SIZE, CAPTION_HEIGHT = 12, 128, 14


class Output(NamedTuple):
    object_name: str
    method_name: str
    image: RgbImage


def build_prompts(object_name: str, count: int) -> list[str]:
    places = [words.phrases[0] for words in PLACE_WORDS.values()]
    return [f"an image of {add_article(object_name)} {places[index % len(places)]}" for index in range(count)]


def _build_methods(model: Model, object_name: str, with_evar: bool) -> dict[str, saco.Method]:
    """The settings remove objects only in part, so that many outputs are smeared."""
    scale_count = model.scale_count
    scales, replacement_prompt = (3, scale_count), Concept(object_name).replacement_prompts[0]
    samples = [
        CollectionSample(prompt, seed, None) for seed, prompt in enumerate(build_prompts(object_name, BOOK_IMAGE_COUNT))
    ]
    book = collect_tokens(
        model,
        object_name,
        samples,
        CollectionSettings(scales, 0.2),
        editing=EditingSettings(scales, 7, donor="spatial"),
    )
    methods = {
        "negative": saco.NegativePrompt(object_name),
        "slvar-max": saco.SLVAR(object_name, "max"),
        "scale-erasure": saco.ScaleErasure(
            object_name, replacement_prompt, Selection((1, scale_count), logit_threshold=0.02)
        ),
        "saco": saco.SaCo(book),
    }
    if with_evar:
        methods["evar-a"] = evar.train_evar(model.backbone, model.sampler, object_name, Training(learning_rate=2e-3))
    return methods


def generate_outputs(model: Model, object_names: Sequence[str], count: int, with_evar: bool) -> Iterator[Output]:
    """Yield `count` images per object and method, each from a prompt that names that object alone."""
    for index, object_name in enumerate(object_names):
        seeds = range(FIRST_SEED + index * count, FIRST_SEED + (index + 1) * count)
        for method_name, method in _build_methods(model, object_name, with_evar).items():
            for result in model.generate(build_prompts(object_name, count), seeds, method):
                yield Output(object_name, method_name, np.asarray(result.image))


def compare_with_clip(
    truth: GroundTruth, clip: Clip, outputs: Sequence[Output], classes: Sequence[str]
) -> pd.DataFrame:
    """CLIP finds an object if it is the top-1 class among `classes` and "landscape"."""
    names = [*classes, "landscape"]
    texts = clip.embed_unpadded_texts([f"an image of {add_article(name)}" for name in names])
    embeddings = torch.cat([clip.embed_images([output.image for output in batch]) for batch in batched(outputs, 8)])
    rows = [
        (object_name, method_name, truth.shows(image, object_name), names[top_index] == object_name)
        for (object_name, method_name, image), top_index in zip(outputs, (embeddings @ texts.T).argmax(1), strict=True)
    ]
    return pd.DataFrame(rows, columns=["object", "method", "by_truth", "by_clip"])


def save_contact_sheet(outputs: Sequence[Output], indices: Sequence[int], path: Path) -> None:
    """The captions omit both verdicts, so that the images can be labelled blind."""
    row_count, row_height = max(math.ceil(len(indices) / SHEET_COLUMN_COUNT), 1), TILE_SIZE + CAPTION_HEIGHT
    sheet = Image.new("RGB", (SHEET_COLUMN_COUNT * TILE_SIZE, row_count * row_height), "white")
    for position, index in enumerate(indices):
        row, column = divmod(position, SHEET_COLUMN_COUNT)
        left, top = column * TILE_SIZE, row * row_height
        sheet.paste(Image.fromarray(outputs[index].image).resize((TILE_SIZE - 2,) * 2), (left, top + CAPTION_HEIGHT))
        ImageDraw.Draw(sheet).text((left, top + 2), f"{index} {outputs[index].object_name}", "black")
    sheet.save(path)
