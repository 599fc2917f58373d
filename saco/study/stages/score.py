"""The score stage: a shard's images to per-image scores. A sensitive shard is also generated here, in memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.study.config.sections import BackboneConfig, Scorers
from saco.study.datasets.base import Row
from saco.study.evaluation import score_files
from saco.study.planning.jobs import MethodSpec, Shard, Slice
from saco.study.stages.generate import read_slice_batches, report_unknown_tokens
from saco.study.stages.image_scorer import BaselineImage, ImageScorer, load_scorer
from saco.study.stages.image_sources import (
    ImageSource,
    StudyImage,
    decode_image,
    hash_pixels,
    open_image_source,
)
from saco.study.stages.model_cache import get_model_identity, load_model
from saco.study.stages.prompts import read_classes
from saco.study.token_maps import ImageKey


def _check_finite(image: StudyImage, scores: Row) -> None:
    for column, value in scores.items():
        if isinstance(value, float) and not math.isfinite(value):
            set_name, index = image.key
            raise SacoError(f"Image {index} of {set_name} got a score that is not a number: {column}={value}.")


@dataclass
class _ShardScorer:
    backbone: BackboneConfig
    scorer: ImageScorer
    shard: Shard
    distractors: dict[str, list[str]]  # by prompt set
    method_source: ImageSource
    vanilla_source: ImageSource | None  # None if the study has no vanilla
    vanilla_scores: dict[ImageKey, Row]

    def _decode_images(self, images: Sequence[StudyImage]) -> list[RgbImage]:
        return [decode_image(self.backbone, image) for image in images]

    def _get_images(self, shard_slice: Slice, rows: list[Row]) -> Sequence[StudyImage]:
        """Return the method's images. A file with the pixels of a generated vanilla image gets that image's digest."""
        batch = list(self.method_source.get_images(shard_slice, rows))
        if self.shard.method.image_directory and self.backbone.source and self.vanilla_source:
            for index, vanilla in enumerate(self.vanilla_source.get_images(shard_slice, rows)):
                facts = batch[index].facts
                if facts["digest"] == hash_pixels(decode_image(self.backbone, vanilla)):
                    batch[index] = replace(batch[index], facts=facts | {"digest": vanilla.facts["digest"]})
        return batch

    def _get_reusable_scores(self, image: StudyImage) -> Row:
        """Return vanilla's scores if `image` is identical to the vanilla image, and otherwise an empty row."""
        scores = self.vanilla_scores.get(image.key)
        return scores if scores and scores["digest"] == image.facts["digest"] else {}

    def _submit_images(
        self, shard_slice: Slice, rows: list[Row], batch: Sequence[StudyImage], indices: list[int]
    ) -> Iterator[Row]:
        """Start scoring the images at `indices` of `batch`, whose prompts are `rows`."""
        is_baseline, vanilla_source = self.shard.is_baseline, self.vanilla_source
        selected_rows = [rows[index] for index in indices]
        baselines: list[BaselineImage] | None = None
        if shard_slice.compare and vanilla_source:
            vanilla_batch = batch if is_baseline else vanilla_source.get_images(shard_slice, rows)
            cache_key = (get_model_identity(self.backbone), *(image.facts["digest"] for image in vanilla_batch))
            batch_baselines = self.scorer.get_baselines(cache_key, partial(self._decode_images, vanilla_batch))
            baselines = [batch_baselines[index] for index in indices]
        if baselines and is_baseline:
            images = [baseline.image for baseline in baselines]
        else:
            images = self._decode_images([batch[index] for index in indices])

        def get_vanilla_images() -> list[RgbImage]:
            if baselines:
                return [baseline.image for baseline in baselines]
            if is_baseline:
                return images
            if vanilla_source is None:
                return []
            return self._decode_images(vanilla_source.get_images(shard_slice, selected_rows))

        prompt_set = shard_slice.prompt_set
        distractors = self.distractors.get(prompt_set.name, [])
        return self.scorer.score_images(prompt_set, selected_rows, images, baselines, distractors, get_vanilla_images)

    def submit_batch(self, shard_slice: Slice, rows: list[Row]) -> Iterator[Row]:
        """Start scoring one batch. Iterating over the returned records waits for the background scorers."""
        batch = self._get_images(shard_slice, rows)
        reused_scores = [self._get_reusable_scores(image) for image in batch]
        unscored_indices = [
            index for index, image in enumerate(batch) if not (image.facts["withheld"] or reused_scores[index])
        ]
        new_scores = self._submit_images(shard_slice, rows, batch, unscored_indices) if unscored_indices else iter(())

        def collect_records() -> Iterator[Row]:
            for index, image in enumerate(batch):
                record = reused_scores[index] | image.facts | {"row": rows[index]["row"]}
                if index in unscored_indices:
                    scores = next(new_scores)
                    _check_finite(image, scores)
                    record |= scores
                yield record

        return collect_records()


def score(
    backbone: BackboneConfig,
    shard: Shard,
    scorers: Scorers,
    rivals: dict[str, list[str]],
    tokens: list[Path],
    vanilla_tokens: list[Path],
    vanilla_scores: list[Path],
    environments: list[Path],
    vanilla: MethodSpec | None,
    out: Path,
) -> None:
    """Write the scores of each image of `shard` to `out`.

    `rivals` has each prompt set's distractor classes. `vanilla` is None if the study has no baseline images.
    """
    scorer = load_scorer(scorers, backbone.device)
    scorer.load_raters(environments)
    identity = get_model_identity(backbone)
    if shard.sensitive and backbone.source:
        report_unknown_tokens(load_model(backbone), shard)
    file_classes = {shard_slice.prompt_set.name: read_classes(shard_slice.file) for shard_slice in shard.slices}
    vanilla_records = score_files.load_scores(vanilla_scores).to_dict("records")
    shard_scorer = _ShardScorer(
        backbone=backbone,
        scorer=scorer,
        shard=shard,
        distractors={set_name: [*classes, *file_classes[set_name]] for set_name, classes in rivals.items()},
        method_source=open_image_source(backbone, shard.method, tokens, shard.sensitive, shard.is_baseline),
        vanilla_source=open_image_source(backbone, vanilla, vanilla_tokens, shard.sensitive, True) if vanilla else None,
        vanilla_scores={(record["set"], record["index"]): record for record in vanilla_records},
    )
    records: list[Row] = []
    pending_records: Iterable[Row] = ()
    for shard_slice in shard.slices:
        for rows in read_slice_batches(shard_slice, backbone.batch_size):
            # The previous batch is collected after this one is submitted, so that the device does not idle.
            submitted_records = shard_scorer.submit_batch(shard_slice, rows)
            records += pending_records
            pending_records = submitted_records
    records += pending_records
    score_files.save_scores(out, identity, records)
