"""The generate stage: a shard's prompts to token maps."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from saco.core import job_context as notes
from saco.core.batches import batched
from saco.engine.generation import Generation
from saco.engine.method import Method
from saco.engine.model import Model
from saco.prompts.readers import Prompt
from saco.prompts.sets import describe_unknown_tokens
from saco.study import token_maps
from saco.study.config.sections import BackboneConfig
from saco.study.datasets.base import Row
from saco.study.planning.jobs import Shard, Slice
from saco.study.stages.method_building import build_method
from saco.study.stages.model_cache import load_model
from saco.study.stages.prompts import read_image_rows
from saco.study.token_maps import ImageKey, PackedImage

log = logging.getLogger(__name__)


def read_slice_batches(part: Slice, size: int) -> Iterator[list[Row]]:
    rows = [row | {"index": index} for index, row in enumerate(read_image_rows(part.file))]
    return batched(rows[part.start : part.stop], size)


def load_stored_images(model: Model, paths: Sequence[Path]) -> dict[ImageKey, PackedImage]:
    images: dict[ImageKey, PackedImage] = {}
    for path in paths:
        identity, found = token_maps.load(path)
        model.backbone.check_identity(identity, str(path))
        images |= {image.key: image for image in found}
    return images


def _packed(results: list[Generation], part: Slice, rows: list[Row]) -> list[PackedImage]:
    name, batch = part.prompt_set.name, rows[0]["index"]
    log.info("drew images %d to %d of %s", batch, rows[-1]["index"], name)
    return [
        PackedImage.from_generation(result, name, row["index"], batch)
        for result, row in zip(results, rows, strict=True)
    ]


def generate_batch(model: Model, method: Method | None, part: Slice, rows: list[Row]) -> list[PackedImage]:
    prompts, seeds = [row["prompt"] for row in rows], [row["seed"] for row in rows]
    with model.backbone.text.suppress_warning():  # report_unknown_tokens names the rows
        results = model.generate(prompts, seeds, method, sensitive=part.prompt_set.sensitive, decode=False)
    return _packed(results, part, rows)


def report_unknown_tokens(model: Model, shard: Shard) -> None:
    """Warn of the shard's rows that have unknown text tokens. Every method has the same rows, so only vanilla warns."""
    if shard.method.parts:
        return
    for part in shard.slices:
        prompts = {Prompt(row["row"], row["prompt"]) for row in read_image_rows(part.file)[part.start : part.stop]}
        if warning := describe_unknown_tokens(model.backbone.text, part.prompt_set.name, prompts):
            notes.get_job_context().warn(warning)


def generate_shard(backbone: BackboneConfig, shard: Shard, vanilla_tokens: list[Path], out: Path) -> None:
    """`vanilla_tokens` are given to a method that starts from them."""
    model, method = load_model(backbone), build_method(shard.method, backbone)
    report_unknown_tokens(model, shard)
    vanilla, images = load_stored_images(model, vanilla_tokens), []
    for part in shard.slices:
        for rows in read_slice_batches(part, backbone.batch_size):
            if vanilla_tokens:
                twins = [vanilla[part.prompt_set.name, row["index"]].to_generation(row["prompt"]) for row in rows]
                recipe = shard.method.parts[0].config.recipe.resolve_plugin()
                images += _packed(recipe.from_vanilla(method, model, twins), part, rows)
            else:
                images += generate_batch(model, method, part, rows)
    token_maps.save_token_maps(out, model.identity, images)
