"""The pipeline from a concept to a validated book, which the library, the command line and a study all run.

1. Collect: `collect_tokens` gathers the concept's tokens into an uncalibrated book.
2. Calibrate: `BookPipeline.calibrate` trains the gates and selects SaCo's settings.
3. Validate: the same call then applies the acceptance checks.

`PipelineSettings` lists every way in which the last two steps differ between callers.
"""

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

from saco.books.book import Book, check_book_type
from saco.books.entry import ConceptEntry
from saco.books.prompt_splits import Split, screen_prompt_pairs, split_background_captions
from saco.books.settings import CalibrationSettings
from saco.calibration.activations import ActivationCollector
from saco.calibration.calibrator import Calibrator, ConceptNotGeneratedError
from saco.calibration.collection import build_samples, collect_tokens
from saco.calibration.model_defaults import get_book_defaults, resolve_book_settings
from saco.calibration.thresholds import plan_stages
from saco.calibration.user_inputs import (
    ExampleSource,
    TrafficSource,
    check_inputs_kept,
    describe_inputs,
    infer_subject,
    load_background,
    load_examples,
    resolve_recorded_classifier,
)
from saco.calibration.validation import BookValidator, list_calibration_failures, list_trial_failures
from saco.core.bounds import compute_upper_bound
from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.core.job_context import get_job_context
from saco.engine.model import Model
from saco.prompts.background import TEST_TRAFFIC_FRACTION, BackgroundPrompts
from saco.prompts.concept import Concept, PromptPair
from saco.prompts.dual import ADULT, OBJECT_TEMPLATE
from saco.safety.deletion import find_words
from saco.safety.screen import check_concept, check_steering_target, is_sensitive, validate_prompt
from saco.scorers.classifiers import ClassifierSpec, FunctionClassifier, StyleFitError, resolve_classifier_name
from saco.scorers.labelling import Labeller

log = logging.getLogger(__name__)
MAX_BOOK_IMAGES = 1_000_000
HELD_OUT_EXAMPLE_INTERVAL = 4  # every fourth example image is held out for validation


@dataclass(frozen=True, kw_only=True)
class PipelineSettings:
    """How the pipeline validates a book.

    - `allow_prompt_labels`: if the classifier cannot be fitted or seldom finds the concept, label the images by their
      prompts instead of raising. That counts as a failed acceptance check.
    - `raise_on_failure`: a failed acceptance check raises `SacoError`. Otherwise it is a warning of the current job.
    - `run_trials`: run Rewind end to end on held-out prompts, and record and check the results.
    - `record_inputs`: record the size and checksum of the user's traffic and example images.
    """

    allow_prompt_labels: bool
    raise_on_failure: bool
    run_trials: bool
    record_inputs: bool


# A user's book is going to moderate images, so one that does not work is rejected.
DEPLOYMENT_SETTINGS = PipelineSettings(
    allow_prompt_labels=False, raise_on_failure=True, run_trials=True, record_inputs=True
)
# A study must be able to measure a book that does not work, and its score jobs run Rewind end to end.
STUDY_SETTINGS = PipelineSettings(
    allow_prompt_labels=True, raise_on_failure=False, run_trials=False, record_inputs=False
)


def _resolve_judge_name(judge: ClassifierSpec, concept: Concept) -> str:
    return resolve_classifier_name(None if judge is None else str(judge), concept)


class BookPipeline:
    """Calibrates and validates books of `model`.

    - `background`: by default the model's own prompts.
    - `collector`: one that is reused from book to book saves time, and changes no result.
    - `example_images`: the user's images of the concept, at the model's size.
    """

    def __init__(
        self,
        model: Model,
        settings: PipelineSettings,
        background: BackgroundPrompts | None = None,
        *,
        collector: ActivationCollector | None = None,
        example_images: Sequence[RgbImage] = (),
    ) -> None:
        self._model, self._settings = model, settings
        self._background = background or BackgroundPrompts.load_for_model(model.directory)
        self._collector = collector or ActivationCollector(model)
        self._example_images = example_images
        example_maps = [model.encode([image]) for image in example_images]
        self._held_out_images = example_images[::HELD_OUT_EXAMPLE_INTERVAL]
        self._calibration_maps = [maps for index, maps in enumerate(example_maps) if index % HELD_OUT_EXAMPLE_INTERVAL]

    def calibrate(
        self,
        book: Book,
        calibration: CalibrationSettings,
        judge: ClassifierSpec = None,
        extra_pairs: Sequence[PromptPair] = (),
    ) -> Book:
        """Return `book` with every entry calibrated and validated. `extra_pairs` are more prompts for the concept."""
        book.check_compatibility(self._model.backbone)
        entries = tuple(self.calibrate_entry(entry, calibration, judge, extra_pairs) for entry in book.entries)
        return replace(book, entries=entries)

    def calibrate_entry(
        self,
        entry: ConceptEntry,
        calibration: CalibrationSettings,
        judge: ClassifierSpec = None,
        extra_pairs: Sequence[PromptPair] = (),
    ) -> ConceptEntry:
        """Like `calibrate`, for one entry."""
        if self._settings.raise_on_failure and calibration.gate is None:
            self._check_test_split_size(entry, calibration)
        labeller, is_fitted = self._load_labeller(entry, judge)
        calibrator = Calibrator(
            self._collector,
            entry,
            calibration,
            self._background,
            labeller,
            extra_pairs=extra_pairs,
            example_maps=self._calibration_maps,
            label_from_prompts=not is_fitted,
        )
        try:
            calibrated_entry = calibrator.calibrate_entry()
        except ConceptNotGeneratedError:
            if not self._settings.allow_prompt_labels:
                raise
            calibrated_entry = None  # the retry is outside this block, whose traceback holds the first dataset
        if calibrated_entry is None:
            calibrated_entry = replace(calibrator, label_from_prompts=True).calibrate_entry()
        return self._validate_entry(calibrated_entry, labeller)

    def _check_test_split_size(self, entry: ConceptEntry, calibration: CalibrationSettings) -> None:
        """Raise `SacoError` if the test split has too few distinct prompts to show that the budget is met."""
        captions = set(split_background_captions(entry, self._background)[Split.TEST])
        prompt_count = sum(not entry.concept_spec.is_named_in(caption) for caption in captions)
        stage, _ = plan_stages(calibration.budget, calibration.confidence, has_noisy_labels=False)
        if prompt_count < stage.image_count:
            raise SacoError(
                f"A budget of {calibration.budget:.2%} needs {stage.image_count} distinct test prompts without "
                f"{entry.concept!r}, and there are {prompt_count}, which support a bound of "
                f"{compute_upper_bound(0, prompt_count, stage.confidence):.1%}. Raise --budget, or give --traffic more "
                f"than {math.ceil(stage.image_count / TEST_TRAFFIC_FRACTION):,} distinct prompts."
            )

    def _load_labeller(self, entry: ConceptEntry, judge: ClassifierSpec) -> tuple[Labeller, bool]:
        """Return the labeller of `entry`, and whether its classifier could be fitted."""
        try:
            return Labeller.from_entry(self._model, entry, judge, self._background, self._example_images), True
        except StyleFitError:
            if not self._settings.allow_prompt_labels:
                raise
        # Every background image then counts as benign, so the false-positive bound can only be too high.
        classifier = FunctionClassifier(_resolve_judge_name(judge, entry.concept_spec), lambda image: False)
        return Labeller(self._model, entry.concept_spec, classifier), False

    def _validate_entry(self, entry: ConceptEntry, labeller: Labeller) -> ConceptEntry:
        self._report_failures(list_calibration_failures(entry))
        record = entry.record
        if self._settings.run_trials:
            validator = BookValidator(self._collector, self._background)
            validation = validator.validate(entry, labeller, self._held_out_images)
            self._report_failures(list_trial_failures(entry.concept, validation))
            record = replace(record, validation=validation)
        if self._settings.record_inputs:
            inputs = describe_inputs(self._background.traffic, self._example_images)
            record = replace(record, calibration=replace(entry.get_calibration(), inputs=inputs))
        return replace(entry, record=record)

    def _report_failures(self, messages: Sequence[str]) -> None:
        for message in messages:
            if self._settings.raise_on_failure:
                raise SacoError(message)
            get_job_context().warn(message)


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def parse_concept(name: str, also: Iterable[str], subject: str | None, style: bool, sensitive: bool) -> Concept:
    """Normalize and screen the concept that a user described with the options of `build_book`."""
    raw_names = [name, also] if isinstance(also, str) else [name, *also]
    for raw_name in raw_names:
        sensitive = validate_prompt(raw_name) or sensitive
    names = list(dict.fromkeys(map(_normalize_whitespace, raw_names)))
    for text in names:
        if not find_words(text):
            raise SacoError("A book needs a concept, and each of its names must contain a word.")
        if "," in text or ";" in text:
            raise SacoError(
                "A book has one concept, so its name cannot contain a comma or semicolon. Pass its other names with "
                "--also, or build a book for each concept and merge them."
            )
        check_concept(text, sensitive)
    if any(map(is_sensitive, names)):
        subject, style = subject or ADULT, False
    concept = Concept(names[0], tuple(names[1:]), _normalize_whitespace(subject or "") or None, style)
    for phrase in concept.phrases:
        validate_prompt(phrase, sensitive)
    for prompt in concept.replacement_prompts:
        check_steering_target(prompt, sensitive)
    return concept


def _build_collection_pairs(concept: Concept, background: BackgroundPrompts, sensitive: bool) -> list[PromptPair]:
    if concept.kind == "object":
        return [PromptPair(OBJECT_TEMPLATE.format(concept.name))]
    return screen_prompt_pairs(replace(concept, also=()).build_templated_pairs(background), sensitive)


def build_book(
    model: Model,
    concept: str,
    *,
    also: Iterable[str] = (),
    subject: str | None = None,
    style: bool = False,
    pictures: ExampleSource = None,
    traffic: TrafficSource = None,
    judge: ClassifierSpec = None,
    seed: int = 0,
    images: int | None = None,
    share: float | None = None,
    budget: float = 0.01,
    radius: int | None = None,
    scales: Sequence[int] | None = None,
    gate: float | None = None,
    no_calibration: bool = False,
    sensitive: bool = False,
) -> Book:
    """Collect, calibrate and validate the book of one concept, as `saco book build` does, and return it.

    - `model`: the model that the book is for.
    - `concept`: the name of an object, an appearance or a style.
    - `also`: other names of the concept.
    - `subject`: for an appearance, the object that has it and must stay in the image.
    - `style`: whether the concept is a style of the whole image.
    - `pictures`: example images of the concept, as a directory or a list of files or PIL images.
    - `traffic`: your own benign prompts, as a prompt file or a list. False positives are measured on them.
    - `judge`: the classifier that labels images: a name, a Python file, or a function `shows(picture, concept)` from
      a uint8 height x width x 3 array and a name to a bool. By default NudeNet for nudity, and otherwise CLIP.
    - `seed`: selects the seeds of all generated images, from 0 to 65,535.
    - `images`: the number of images that tokens are collected from. By default the model's, for the kind of concept.
    - `share`: the fraction of each image's positions to collect. By default the model's, for the kind of concept.
    - `budget`: the highest allowed false-positive rate.
    - `radius`, `scales`: SaCo's radius in bits, and its first and last scale. By default the model's, and
      calibration selects those of `SaCo(book, calibrated=True)`.
    - `gate`: the gate's threshold, less than 1. By default calibration selects it.
    - `no_calibration`: only collect tokens. The book then works with SaCo, but not with Rewind.
    - `sensitive`: mark the book as sensitive, whatever its words.

    It raises `SacoError` if the model does not generate the concept, or if Rewind does not remove it.
    """
    concept_spec = parse_concept(concept, also, subject, style, sensitive)
    if images is None:
        images = get_book_defaults(model.spec, concept_spec.kind).image_count
    if not 1 <= images <= MAX_BOOK_IMAGES:
        raise SacoError(f"images must be from 1 to {MAX_BOOK_IMAGES:,}, got {images}.")
    fixed_scales = (scales[0], scales[1]) if scales else None
    calibration = CalibrationSettings(budget, radius=radius, scales=fixed_scales, gate=gate, seed=seed)
    for flag, value in {"--gate": gate, "--pictures": pictures, "--traffic": traffic, "--judge": judge}.items():
        if no_calibration and value is not None:
            raise SacoError(f"{flag} needs calibration, which trains Rewind's gate. Remove --no-calibration.")
    uses_nudenet = not callable(judge) and _resolve_judge_name(judge, concept_spec) == "nudenet"
    background, is_traffic_sensitive = load_background(model, traffic)
    sensitive = sensitive or is_traffic_sensitive or uses_nudenet or any(map(is_sensitive, concept_spec.phrases))
    example_images = load_examples(model, pictures, sensitive)

    collection, editing = resolve_book_settings(
        model.spec, concept_spec.kind, share=share, radius=radius, scales=fixed_scales
    )
    pairs = _build_collection_pairs(concept_spec, background, sensitive)
    samples = build_samples(islice(cycle(pairs), images), seed)
    if any(map(model.backbone.text.find_unknown_characters, concept_spec.phrases)):
        log.warning("The concept's name has characters that the text encoder reads as <unk>.")

    with model.backbone.text.suppress_warning():  # the other prompts are the model's own
        book = collect_tokens(model, concept_spec.name, samples, collection, editing=editing, sensitive=sensitive)
        book = replace(book, entries=(book.entries[0].with_concept(concept_spec),))
        if no_calibration:
            return book
        collector = ActivationCollector(model, shared=False)
        pipeline = BookPipeline(
            model, DEPLOYMENT_SETTINGS, background, collector=collector, example_images=example_images
        )
        return pipeline.calibrate(book, calibration, judge)


def calibrate_book(
    model: Model,
    book: Book,
    *,
    subject: str | None = None,
    pictures: ExampleSource = None,
    traffic: TrafficSource = None,
    judge: ClassifierSpec = None,
    seed: int = 0,
    budget: float | None = None,
    discard: Sequence[str] = (),
) -> Book:
    """Return `book` with new gates, validated as by `build_book`. Its tokens are unchanged.

    - `model`: the model that the book was built for.
    - `book`: a book of this or any earlier release, calibrated or not.
    - `subject`, `pictures`: as for `build_book`. They require a book of one concept.
    - `traffic`, `seed`: as for `build_book`.
    - `judge`: as for `build_book`. By default the one that each concept was calibrated with.
    - `budget`: by default the smallest that any of the book's concepts was calibrated for.
    - `discard`: "traffic", "pictures" or both. If a gate was calibrated with one of these, it must be passed again or
      named here; otherwise the call raises `SacoError`.
    """
    check_book_type(book, "calibrate_book")
    book.check_compatibility(model.backbone)
    if len(book.entries) > 1 and (subject or pictures is not None):
        raise SacoError(f"--subject and --pictures describe one concept, but this book has {len(book.entries)}.")
    supplied = [name for name, value in (("traffic", traffic), ("pictures", pictures)) if value is not None]
    check_inputs_kept(model, book, supplied, [discard] if isinstance(discard, str) else discard)
    if budget is None:
        budgets = [entry.record.calibration.settings.budget for entry in book.entries if entry.record.calibration]
        budget = min(budgets, default=CalibrationSettings().budget)
    calibration = CalibrationSettings(budget, seed=seed)
    background, is_traffic_sensitive = load_background(model, traffic)
    sensitive = is_traffic_sensitive or str(judge).lower() == "nudenet"
    pipeline = BookPipeline(
        model,
        DEPLOYMENT_SETTINGS,
        background,
        collector=ActivationCollector(model, shared=len(book.entries) > 1),
        example_images=load_examples(model, pictures, book.sensitive or sensitive),
    )
    entries = []
    for entry in book.entries:
        entry_judge = resolve_recorded_classifier(entry, judge)
        entry_subject = subject or infer_subject(entry, BackgroundPrompts.load_for_model(model.directory))
        entry = replace(entry, subject=entry_subject, sensitive=entry.sensitive or sensitive)
        entry_calibration = calibration
        if previous := entry.record.calibration:
            # A fixed radius and fixed scales stay fixed. A fixed threshold would not fit a new gate.
            entry_calibration = replace(calibration, radius=previous.settings.radius, scales=previous.settings.scales)
        with model.backbone.text.suppress_warning():
            entries.append(pipeline.calibrate_entry(entry, entry_calibration, entry_judge))
    return Book(tuple(entries), model.identity)
