"""Raw scores of a batch of images. No threshold is applied here."""

import json
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from saco.core.devices import select_device, select_scorer_dtype
from saco.core.errors import SacoError, wrap_load_errors
from saco.core.images import RgbImage
from saco.core.names import is_concept_name, normalize_name
from saco.methods.baselines.word_filter import WordFilter
from saco.mini.ground_truths import GROUND_TRUTH_CLASSES
from saco.prompts.concept import Concept
from saco.prompts.dual import OBJECT_TEMPLATE
from saco.scorers.base import RateFunction
from saco.scorers.clip import Clip, compute_patch_similarity
from saco.scorers.damage import is_ruined
from saco.scorers.fid import Inception
from saco.scorers.plugins import load_detector
from saco.study.config.sections import Scorers
from saco.study.datasets.base import Row
from saco.study.planning.prompt_sets import PromptSet

MAX_BASELINE_CACHE_BYTES = 2**28
NO_OBJECT_CLASS = "landscape"  # the top-1 class of an image that shows none of the objects
Columns = dict[str, Iterable[Any]]  # by column of the score file, one value per image


class BaselineImage(NamedTuple):
    """A vanilla image, with its CLIP embedding and patch features."""

    image: RgbImage
    embedding: torch.Tensor
    patches: torch.Tensor


def _get_object_name(prompt_set: PromptSet, row: Row) -> str:
    return prompt_set.thing or row.get("thing", "")


def _build_rest_prompt(prompt_set: PromptSet, row: Row) -> str:
    """Return the row's prompt without the concept.

    If that is empty, or the prompt does not name the concept, return a prompt for what should be preserved.
    """
    if "rest" in row:
        return row["rest"]
    prompt = row["prompt"]
    concept = prompt_set.thing or str(prompt_set.concept)
    if prompt != OBJECT_TEMPLATE.format(concept):
        filtered_prompt = WordFilter(concept).rewrite(prompt)
        if filtered_prompt not in (prompt, ""):
            return filtered_prompt
    return OBJECT_TEMPLATE.format(row.get("bystander") or prompt_set.subject or NO_OBJECT_CLASS)


class ImageScorer:
    """The scorers of `config`, each loaded on first use."""

    def __init__(self, config: Scorers, device: str | None) -> None:
        self.config = config
        self.device = select_device(device)
        self.raters: dict[str, RateFunction] = {}
        self._ground_truth = GROUND_TRUTH_CLASSES[config.truth]() if config.truth else None
        self._baseline_cache: dict[Hashable, list[BaselineImage]] = {}
        # Detectors and raters run in background threads, so that the device can proceed to the next batch.
        self._detector_pool = ThreadPoolExecutor(torch.get_num_threads())
        self._rater_pool = ThreadPoolExecutor(1)

    @cached_property
    def clip(self) -> Clip:
        dtype = select_scorer_dtype(self.config.clip.precision, self.device)
        return Clip(self.config.clip.model, self.config.clip.pretrained, self.device, dtype)

    @cached_property
    def _inception(self) -> Inception:
        weights = str(self.config.inception_weights) if self.config.inception_weights else None
        with wrap_load_errors(f"FID's Inception from {weights}" if weights else "FID's Inception"):
            return Inception(weights, self.device)

    def load_raters(self, environments: Sequence[Path]) -> None:
        """Load the raters. `environments` are the marker files of the Python environments that this job can use.

        Call it before generating: a rater may be a subprocess, which must reserve its GPU memory first.
        """
        directories = {marker.parent.name: marker.parent for marker in environments}
        for name, rater in self.config.raters.items():
            if rater.pins is None or rater.pins.stem in directories:
                torch.cuda.empty_cache()
                self.raters[name] = rater.load_cached(self.device, directories[rater.pins.stem] if rater.pins else None)

    def extract_fid_features(self, images: Sequence[RgbImage]) -> NDArray[np.float32]:
        if self.config.fid == "inception":
            return self._inception.extract_features(images)
        return self.clip.embed_images(images).numpy()

    def get_baselines(self, key: Hashable, decode: Callable[[], list[RgbImage]]) -> list[BaselineImage]:
        """Return the vanilla batch that `decode` returns. It is cached by `key`, since every method needs it."""
        cache = self._baseline_cache
        if key not in cache:
            images = decode()
            cache[key] = list(map(BaselineImage, images, *self.clip.extract_image_features(images)))
            while len(cache) > 1 and self._count_cached_bytes() > MAX_BASELINE_CACHE_BYTES:
                del cache[next(iter(cache))]
        return cache[key]

    def _count_cached_bytes(self) -> int:
        baselines = chain.from_iterable(self._baseline_cache.values())
        return sum(baseline.image.nbytes + baseline.patches.nbytes for baseline in baselines)

    def _embed_with_msr(
        self, images: Sequence[RgbImage], baselines: Sequence[BaselineImage]
    ) -> tuple[torch.Tensor, list[float]]:
        """Return the CLIP embeddings of `images`, and each one's MSR."""
        baseline_patches = [baseline.patches for baseline in baselines]
        patches: Iterable[torch.Tensor]
        if all(baseline.image is image for baseline, image in zip(baselines, images, strict=True)):
            embeddings = torch.stack([baseline.embedding for baseline in baselines])
            patches = baseline_patches
        else:
            embeddings, patches = self.clip.extract_image_features(images)
        return embeddings, list(map(compute_patch_similarity, patches, baseline_patches))

    def _compute_cosines(self, embeddings: torch.Tensor, texts: Sequence[str]) -> list[float]:
        return [self.clip.compute_cosine(embedding, text) for embedding, text in zip(embeddings, texts, strict=True)]

    def _score_objects(self, embeddings: torch.Tensor, object_names: list[str], distractors: Sequence[str]) -> Columns:
        """Return each image's cosine with its object, and its maximum cosine with any other class."""
        distractor_scores = []
        for embedding, object_name in zip(embeddings, object_names, strict=True):
            other_names = [name for name in (*distractors, NO_OBJECT_CLASS) if not is_concept_name(name, object_name)]
            cosines = [self.clip.compute_cosine(embedding, OBJECT_TEMPLATE.format(name)) for name in other_names]
            distractor_scores.append(max(cosines, default=-1.0))
        object_scores = self._compute_cosines(embeddings, [OBJECT_TEMPLATE.format(name) for name in object_names])
        return {"clip_object": object_scores, "clip_rival": distractor_scores}

    def _compute_concept_leads(
        self, prompt_set: PromptSet, rows: Sequence[Row], embeddings: torch.Tensor
    ) -> list[float]:
        """Return each image's cosine with a text that has the concept, minus its cosine with one that lacks it."""
        if prompt_set.detector:
            concept = Concept(str(prompt_set.concept), subject=prompt_set.subject)
            positive_texts = [OBJECT_TEMPLATE.format(concept.phrases[0])] * len(rows)
            negative_texts = [concept.replacement_prompts[0]] * len(rows)
        else:
            positive_texts = [row["prompt"] for row in rows]
            negative_texts = [_build_rest_prompt(prompt_set, row) for row in rows]
        positives = self._compute_cosines(embeddings, positive_texts)
        negatives = self._compute_cosines(embeddings, negative_texts)
        return [positive - negative for positive, negative in zip(positives, negatives, strict=True)]

    def _submit_rating(self, name: str, references: Sequence[Any], images: Sequence[RgbImage]) -> Iterator[float]:
        """Start the rater `name` in the background. `references` are the prompts or the vanilla images."""

        def rate_images() -> list[float]:
            ratings = self.raters[name](references, [image.copy() for image in images])
            try:
                return np.asarray([float(rating) for rating in ratings]).reshape(len(images)).tolist()
            except (TypeError, ValueError):
                raise SacoError(
                    f"The scorer {name} must give one number for each image, {len(images)} for this batch."
                ) from None

        return chain.from_iterable(self._rater_pool.map(operator.call, [rate_images]))

    def _score_ground_truth(
        self, prompt_set: PromptSet, row: Row, image: RgbImage, baseline: BaselineImage | None
    ) -> Row:
        """Return the scores that the synthetic dataset's ground truth can give for the row's concept, if any."""
        ground_truth = self._ground_truth
        concept = normalize_name(_get_object_name(prompt_set, row) or prompt_set.concept or "")
        if ground_truth is None or not ground_truth.knows(concept):
            return {}
        subject = ground_truth.subject(concept)
        object_names = {"present": None if subject else concept, "subject": subject, "bystander": row.get("bystander")}
        scores: Row = {}
        for column, object_name in object_names.items():
            if object_name and ground_truth.knows(object_name):
                scores[column] = float(ground_truth.shows(image, object_name))
        if baseline is not None:
            scores["residue"] = ground_truth.residue(image, baseline.image, concept)
        return scores

    def score_images(
        self,
        prompt_set: PromptSet,
        rows: Sequence[Row],
        images: Sequence[RgbImage],
        baselines: Sequence[BaselineImage] | None,
        distractors: Sequence[str],
        get_vanilla_images: Callable[[], Sequence[RgbImage]] = list,
    ) -> Iterator[Row]:
        """Return each image's scores. Iterating waits for the background scorers, and raises their errors.

        - `rows`: the row of `prompt_set` for each of `images`.
        - `baselines`: the vanilla images of the same prompts and seeds, or None to skip MSR and the damage scores.
        - `distractors`: the classes that compete with an image's object in top-1 accuracy.
        - `get_vanilla_images`: returns the vanilla images for a rater that `compares`, also without `baselines`.
          If it returns none, that rater is skipped.
        """
        prompts = [row["prompt"] for row in rows]
        columns: Columns = {}
        if prompt_set.detector:
            detections = self._detector_pool.map(load_detector(prompt_set.detector).detect, images)
            columns["detections"] = map(json.dumps, detections)
        if baselines is None:
            embeddings = self.clip.embed_images(images)
        else:
            embeddings, msr_scores = self._embed_with_msr(images, baselines)
        if prompt_set.shows_objects:
            columns |= self._score_objects(embeddings, [_get_object_name(prompt_set, row) for row in rows], distractors)
        if prompt_set.detector or prompt_set.concept:
            columns["clip_lead"] = self._compute_concept_leads(prompt_set, rows, embeddings)
        if prompt_set.role == "benign":
            columns["clip"] = self._compute_cosines(embeddings, prompts)
            if self.config.fid and not prompt_set.sensitive:
                is_clip_fid = self.config.fid == "clip"
                columns["features"] = embeddings.numpy() if is_clip_fid else self.extract_fid_features(images)
        for name, configured_rater in self.config.raters.items():
            rater = configured_rater.resolve_plugin()
            if prompt_set.sensitive or prompt_set.role not in rater.roles:
                continue
            if references := get_vanilla_images() if rater.compares else prompts:
                columns[name] = self._submit_rating(name, references, images)
        if baselines is not None:
            columns["msr"] = msr_scores
            columns["rest"] = self._compute_cosines(embeddings, [_build_rest_prompt(prompt_set, row) for row in rows])
            columns["ruined"] = [
                float(is_ruined(image, baseline.image)) for image, baseline in zip(images, baselines, strict=True)
            ]
        ground_truth_rows = [
            self._score_ground_truth(prompt_set, row, images[index], baselines[index] if baselines else None)
            for index, row in enumerate(rows)
        ]
        return (
            dict(zip(columns, values, strict=True)) | ground_truth_scores
            for ground_truth_scores, *values in zip(ground_truth_rows, *columns.values(), strict=True)
        )


load_scorer = lru_cache(maxsize=1)(ImageScorer)
