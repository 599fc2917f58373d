"""Calibrating an entry: training its gate, and selecting SaCo's settings, within a false-positive budget.

The background images form three disjoint splits. The train split fits the probes, and the validation split selects a
gate and orders SaCo's settings. The test split is used last, so that the bounds that are measured on it hold.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain, cycle, islice

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from saco.books.coverage import describe_coverage
from saco.books.entry import ConceptEntry
from saco.books.gate import Gate, ProbeBank
from saco.books.masks import Mask
from saco.books.prompt_splits import Split, screen_prompt_pairs, split_background_captions, split_positive_prompts
from saco.books.record import (
    BoundTerms,
    CalibrationRecord,
    CalibrationSettingsRecord,
    ErrorRates,
    LabelCounts,
    ThresholdPoint,
)
from saco.books.settings import CalibrationSettings, CollectionSettings, EditingSettings
from saco.calibration.activations import ActivationBatch, ActivationCollector, concatenate_token_maps
from saco.calibration.collection import select_positions
from saco.calibration.gate_testing import GateTester
from saco.calibration.hard_negatives import build_class_prompts, select_similar_classes
from saco.calibration.probe_training import (
    ProbeTrainer,
    Scores,
    compute_pooled_logits,
    find_background_positives,
    select_gate,
)
from saco.calibration.radius import select_editing_settings
from saco.calibration.thresholds import ThresholdSelection
from saco.core.batches import batched, map_batches
from saco.core.errors import SacoError
from saco.core.seeds import SeedRanges
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import PromptPair
from saco.prompts.variations import WORD_PRESERVING_VARIATIONS, vary_prompts
from saco.safety.deletion import find_words
from saco.scorers.classifiers import ObjectClassifier
from saco.scorers.labelling import Labeller

MIN_POSITIVE_FRACTION = 0.15  # of the images whose prompt asks for the concept
BACKGROUND_VARIATION_INTERVAL = 6  # in the train and validation splits
MIN_WORD_COUNT = 3  # of a word in Gate.word_counts
CONCEPT_AREA_FRACTION = 0.25  # of a positive image's positions; SaCo's recall is measured on them


class ConceptNotGeneratedError(SacoError):
    """The classifier finds the concept in too few of the images whose prompts ask for it."""


def hash_test_split(model: Model, captions: list[str], seed: int) -> str:
    """Return a hash that is equal for two gates whose false positives were counted on the same images."""
    description = repr((captions, SeedRanges(seed).background_starts[Split.TEST], model.sampler))
    return hashlib.sha256(description.encode(errors="replace")).hexdigest()[:16]


@dataclass(frozen=True)
class _LabelledBatch:
    batch: ActivationBatch
    attention: Tensor  # to the concept, B x h x w
    is_positive: NDArray[np.bool_]


@dataclass
class Calibrator:
    """Calibrates one entry, once.

    - `extra_pairs`: more prompts that ask for the concept.
    - `example_maps`: the token maps of each of the user's example images.
    - `label_from_prompts`: label every image whose prompt asks for the concept as positive, without the classifier.
    """

    collector: ActivationCollector
    entry: ConceptEntry
    settings: CalibrationSettings
    background: BackgroundPrompts
    labeller: Labeller
    extra_pairs: Sequence[PromptPair] = ()
    example_maps: Sequence[list[Tensor]] = ()
    label_from_prompts: bool = False

    def __post_init__(self) -> None:
        entry, settings = self.entry, self.settings
        if settings.scales and not entry.harmful.keys() >= set(range(settings.scales[0], settings.scales[1] + 1)):
            raise SacoError(
                f"Calibration's scales {settings.scales} are not all in the book, which has {sorted(entry.harmful)}."
            )
        self._model = self.collector.model
        self._seeds = SeedRanges(settings.seed)
        pairs = cycle(split_positive_prompts(entry, self.background, self.extra_pairs).calibration)
        self._train_pairs = list(islice(pairs, settings.concept_images))
        self._validation_pairs = list(islice(pairs, settings.validation_concept_images))
        self._varied_prompts = {pair.prompt for pair in (*self._train_pairs, *self._validation_pairs) if pair.is_varied}
        self._traffic = set(self.background.traffic)  # with the variants of the user's prompts
        train_example_count = len(self.example_maps) * 3 // 4
        self._train_examples = self.example_maps[:train_example_count]
        self._validation_examples = self.example_maps[train_example_count:]
        self._captions = split_background_captions(entry, self.background)
        self._prompted_count = self._positive_count = 0  # of the images that the classifier has labelled

    def _is_eligible(self, caption: str) -> bool:
        return not self.entry.concept_spec.is_named_in(caption)

    def _generate_background(self, split: Split, image_count: int) -> Iterator[ActivationBatch]:
        """Yield `image_count` images of the train or validation split whose caption does not name the concept."""
        generated_count = 0
        captions = vary_prompts(
            self._captions[split], BACKGROUND_VARIATION_INTERVAL, WORD_PRESERVING_VARIATIONS, self.entry.sensitive
        )
        self._traffic.update(
            variant
            for variant, caption in zip(captions, self._captions[split], strict=True)
            if caption in self._traffic
        )

        def get_remaining_count() -> int:
            return image_count - generated_count

        first_seed = self._seeds.background_starts[split]
        for batch in self.collector.generate_background(
            captions, first_seed, get_remaining_count, self._is_eligible, repeat=True
        ):
            generated_count += batch.image_count
            yield batch

    def _hide_varied(self, prompts: Sequence[str]) -> list[str]:
        """Replace varied prompts with "". The model may not recognize the name in one, so it does not attend to it."""
        return ["" if prompt in self._varied_prompts else prompt for prompt in prompts]

    def _label_as_positive(self, batch: ActivationBatch) -> _LabelledBatch:
        attention = self.labeller.compute_attention(batch.token_maps, self._hide_varied(batch.prompts))
        return _LabelledBatch(batch, attention, np.ones(batch.image_count, bool))

    def _generate_labelled(self, pairs: Sequence[PromptPair], first_seed: int) -> Iterator[_LabelledBatch]:
        """Generate and label images whose prompts ask for the concept."""
        for batch in self.collector.generate_batches([pair.prompt for pair in pairs], first_seed, self.entry.sensitive):
            if self.label_from_prompts:
                yield self._label_as_positive(batch)
                continue
            is_positive, attention = self.labeller.label_images(batch.token_maps, self._hide_varied(batch.prompts))
            self._prompted_count += len(is_positive)
            self._positive_count += int(is_positive.sum())
            yield _LabelledBatch(batch, attention, is_positive)

    def _read_examples(self, example_maps: Sequence[list[Tensor]]) -> Iterator[ActivationBatch]:
        for batch in batched(example_maps, self.collector.batch_size):
            yield self.collector.read_token_maps(concatenate_token_maps(batch))

    @cached_property
    def _hard_negative_prompts(self) -> tuple[list[str], list[str]]:
        """The train and validation prompts for an appearance's subject, or for classes that resemble an object."""
        entry, classifier = self.entry, self.labeller.judge
        if entry.subject:
            return [pair.paired_prompt for pair in self._train_pairs if pair.paired_prompt][::2], []
        is_generated_by_name = not (self.example_maps or self.label_from_prompts)
        if entry.sensitive or not (is_generated_by_name and isinstance(classifier, ObjectClassifier)):
            return [], []
        classes = select_similar_classes(self._model, classifier, entry.concept, self._seeds)
        return build_class_prompts(entry.concept_spec, self.background, classes)

    def _generate_negatives(self, split: Split, background_count: int) -> Iterator[ActivationBatch]:
        """Yield `background_count` background images of the train or validation split, and then its hard negatives."""
        yield from self._generate_background(split, background_count)
        first_seed = self._seeds.hard_negative_starts[split]
        yield from self.collector.generate_batches(self._hard_negative_prompts[split], first_seed, self.entry.sensitive)

    def _collect_train_split(self) -> ProbeTrainer:
        pairs, examples = self._train_pairs, self._train_examples
        hard_negative_count = len(self._hard_negative_prompts[Split.TRAIN])
        image_count = len(pairs) + len(examples) + hard_negative_count + self.settings.background_images
        trainer = ProbeTrainer(self.collector, self.labeller, image_count, has_prompt_probe=not self.example_maps)

        for labelled in map(self._label_as_positive, self._read_examples(examples)):
            trainer.add_positives(labelled.batch, labelled.attention, labelled.is_positive)
        for labelled in self._generate_labelled(pairs, self._seeds.train_start):
            trainer.add_positives(labelled.batch, labelled.attention, labelled.is_positive)
        if not (self.label_from_prompts or examples) and self._positive_count < MIN_POSITIVE_FRACTION * len(pairs):
            raise ConceptNotGeneratedError(
                f"The model does not generate {self.entry.concept_spec.phrases[0]!r}: the judge "
                f"({self.labeller.judge.name}) found it in {self._positive_count} of the {len(pairs)} images that "
                f"asked for it, and {MIN_POSITIVE_FRACTION:.0%} are required."
            )
        for batch in self._generate_negatives(Split.TRAIN, self.settings.background_images):
            trainer.add_negatives(batch)
        return trainer

    def _train_gate(self, trainer: ProbeTrainer) -> tuple[Gate, Scores, ActivationBatch]:
        """Return the best gate, its scores for the positive validation images, and the benign validation images."""
        probes = trainer.fit_probes()
        probe_bank = ProbeBank(probes, self._model.device)
        pixel_trainer = trainer.pixel_trainer
        positive_parts, positive_pixel_parts = [], []
        for labelled in chain(
            self._generate_labelled(self._validation_pairs, self._seeds.held_out_start),
            map(self._label_as_positive, self._read_examples(self._validation_examples)),
        ):
            batch, is_positive = labelled.batch, labelled.is_positive
            positive_parts.append(compute_pooled_logits(probe_bank, batch)[is_positive])
            positive_pixel_parts.append(pixel_trainer.compute_logits(batch, labelled.attention)[is_positive])
        positive_logits = np.concatenate(positive_parts)
        if not len(positive_logits):
            raise ConceptNotGeneratedError(
                f"None of the {len(self._validation_pairs)} validation images of {self.entry.concept!r} showed it."
            )

        batches, background_parts, background_pixel_parts = [], [], []
        for batch in self._generate_negatives(Split.VALIDATION, self.settings.validation_background_images):
            background_parts.append(compute_pooled_logits(probe_bank, batch))
            background_pixel_parts.append(pixel_trainer.compute_logits(batch))
            batches.append(batch.drop_features())
        background, background_logits = ActivationBatch.concatenate(batches), np.concatenate(background_parts)

        # Images are ranked at the last scale, by the prompt's probe if there is one and else by the mean of all probes.
        ranking_probes = slice(-1, None) if trainer.has_prompt_probe else slice(None)
        mislabelled = find_background_positives(
            self.labeller,
            background.token_maps,
            background_logits[:, ranking_probes, -1].mean(1),
            positive_logits[:, ranking_probes, -1].mean(1),
        )
        benign_rows = [row for row in range(background.image_count) if row not in mislabelled] or [0]
        gate, positive_scores = select_gate(
            probes, trainer.has_prompt_probe, self.collector.scales, positive_logits, background_logits[benign_rows]
        )
        pixel_gate = pixel_trainer.select_gate(
            np.concatenate(positive_pixel_parts),
            np.concatenate(background_pixel_parts)[benign_rows],
            self.entry.sensitive,
        )
        return replace(gate, pixel_gate=pixel_gate), positive_scores, background.select_rows(benign_rows)

    def _test_gate(self, gate: Gate) -> tuple[ThresholdSelection, Scores, ActivationBatch]:
        recall = max(self._positive_count / max(self._prompted_count, 1), MIN_POSITIVE_FRACTION)
        tester = GateTester(gate, self.collector, self.labeller, recall, self.entry.sensitive)
        return tester.run_test(self.settings, self._captions[Split.TEST], self._is_eligible)

    def _compute_gate_rates(
        self, selection: ThresholdSelection, positive_scores: Scores, benign_scores: Scores
    ) -> ErrorRates:
        def compute_point(threshold: float) -> ThresholdPoint:
            recall, false_positive_rate = (positive_scores > threshold).mean(), (benign_scores > threshold).mean()
            return ThresholdPoint(threshold, float(recall), float(false_positive_rate))

        thresholds = np.unique(np.concatenate([positive_scores, benign_scores, [selection.threshold]])).tolist()
        point, bound = compute_point(selection.threshold), selection.bound
        curve = tuple(map(compute_point, thresholds))
        return ErrorRates(point.recall, point.false_positive_rate, bound, bound <= self.settings.budget, curve)

    def _calibrate_editing(
        self, validation: ActivationBatch, test: ActivationBatch
    ) -> tuple[EditingSettings, ErrorRates]:
        """Select SaCo's settings, given the benign images of the validation and test splits."""
        model, entry = self._model, self.entry
        scales = self.settings.scales or (min(entry.harmful), max(entry.harmful))
        pairs = self.extra_pairs or replace(entry.concept_spec, also=()).build_templated_pairs(self.background)
        pairs = list(
            islice(cycle(screen_prompt_pairs(pairs, entry.sensitive)), self.settings.validation_concept_images)
        )
        requests = [
            GenerationRequest(pair.prompt, seed, entry.sensitive)
            for seed, pair in enumerate(pairs, self._seeds.editing_start)
        ]

        def generate_batch(batch: Sequence[GenerationRequest]) -> tuple[list[Tensor], dict[int, Mask]]:
            drawing = model.start_requests(batch, last_scale=scales[1])
            masks = select_positions(drawing, entry.concept, CollectionSettings(scales, CONCEPT_AREA_FRACTION))
            return drawing.tokens, masks

        batch_size = model.compute_batch_size(last_scale=scales[1])
        map_parts, mask_parts = zip(*map_batches(generate_batch, requests, batch_size), strict=True)
        return select_editing_settings(
            entry,
            self.settings,
            positive_maps=concatenate_token_maps(map_parts),
            concept_masks={scale: np.concatenate([masks[scale] for masks in mask_parts]) for scale in mask_parts[0]},
            validation_maps=validation.token_maps,
            test_maps=test.token_maps,
        )

    def _count_words(self, prompts: Sequence[str]) -> dict[str, int]:
        """Count the frequent words of `prompts`. The result is stored in the book, so users' traffic is excluded."""
        public_prompts = (prompt for prompt in prompts if prompt not in self._traffic)
        word_counts = Counter(word[0].casefold() for prompt in public_prompts for word in find_words(prompt))
        return {word: count for word, count in word_counts.items() if count >= MIN_WORD_COUNT}

    def _count_labels(self, background_positive_count: int) -> LabelCounts:
        counts = LabelCounts(self.label_from_prompts, background_positive_count)
        if self.label_from_prompts:
            return counts
        return replace(counts, prompted_count=self._prompted_count, positive_count=self._positive_count)

    def calibrate_entry(self) -> ConceptEntry:
        """Return the entry with a new gate, calibrated editing settings and calibration record, and no validation."""
        trainer = self._collect_train_split()
        mislabelled = trainer.clean_labels()
        gate, positive_scores, validation = self._train_gate(trainer)
        selection, benign_scores, test = self._test_gate(gate)
        threshold = selection.threshold
        editing, editing_rates = self._calibrate_editing(validation, test)
        benign_prompts = [prompt for row, prompt in enumerate(trainer.negative_prompts) if row not in mislabelled]
        record = CalibrationRecord(
            settings=CalibrationSettingsRecord(**asdict(self.settings)),
            classifier_name=self.labeller.judge.name,
            labels=self._count_labels(len(mislabelled)),
            test_image_count=len(benign_scores),
            test_split_hash=hash_test_split(self._model, self._captions[Split.TEST], self.settings.seed),
            false_positive_seeds=tuple(test.requests[row].seed for row in np.flatnonzero(benign_scores > threshold)),
            gate_rates=self._compute_gate_rates(selection, positive_scores, benign_scores),
            editing_rates=editing_rates,
            bound_terms=BoundTerms(selection.allowed_count, selection.confidence),
            coverage=describe_coverage(self._model),
        )
        return replace(
            self.entry,
            gate=replace(gate, threshold=threshold, word_counts=self._count_words(benign_prompts)),
            retired_gate=None,
            calibrated=editing,
            record=replace(self.entry.record, calibration=record, validation=None),
        )
