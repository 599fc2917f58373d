"""A user's inputs to calibration: loading and recording them, and recovering them from a book to recalibrate it."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from saco.books.book import Book
from saco.books.entry import ConceptEntry
from saco.books.prompt_splits import Split, split_background_captions
from saco.books.record import InputDigest, InputsRecord
from saco.calibration.calibrator import hash_test_split
from saco.core.errors import SacoError, SafetyError
from saco.core.files import PathLike
from saco.core.images import RgbImage
from saco.engine.model import Model
from saco.prompts.background import BackgroundPrompts
from saco.prompts.dual import ADULT
from saco.prompts.readers import Prompt
from saco.prompts.sets import describe_unknown_tokens, read_screened_prompts
from saco.safety.deletion import find_words
from saco.safety.screen import check_length, is_sensitive
from saco.safety.user_images import ImageSource, load_example_images
from saco.scorers.classifiers import ClassifierSpec

log = logging.getLogger(__name__)
INPUT_NAMES = ("traffic", "pictures")  # as the options name them
TrafficSource = PathLike | Iterable[str] | None
ExampleSource = PathLike | Iterable[ImageSource] | None


def load_background(model: Model, traffic: TrafficSource) -> tuple[BackgroundPrompts, bool]:
    """Return the model's background prompts combined with `traffic`, and whether `traffic` is a sensitive set."""
    background = BackgroundPrompts.load_for_model(model.directory)
    if traffic is None:
        return background, False
    if isinstance(traffic, str | os.PathLike):
        screened = read_screened_prompts(Path(traffic))
        prompts, sensitive = screened.prompts, screened.sensitive
        if notice := screened.format_notice(traffic):
            log.warning(notice)
    else:
        prompts, sensitive = [Prompt(row, text) for row, text in enumerate(traffic, 1)], False
        for prompt in prompts:
            check_length(prompt.text)
    if warning := describe_unknown_tokens(model.backbone.text, "traffic", prompts):
        log.warning(warning)
    return background.with_traffic([prompt.text for prompt in prompts]), sensitive


def load_examples(model: Model, source: ExampleSource, sensitive: bool) -> list[RgbImage]:
    """Return the user's example images at the model's size. A `sensitive` book is refused any."""
    if source is None:
        return []
    if sensitive:
        raise SafetyError("Refused: no sensitive book is built from images (--pictures).")
    return list(load_example_images(source, model.size))


def _compute_digest(items: Iterable[bytes]) -> InputDigest | None:
    """Return the number of `items` and one SHA-256 of all of them in any order, or None if there are none."""
    digests = sorted(hashlib.sha256(item).digest() for item in items)
    return InputDigest(len(digests), hashlib.sha256(b"".join(digests)).hexdigest()) if digests else None


def describe_inputs(traffic: Collection[str], example_images: Sequence[RgbImage]) -> InputsRecord:
    return InputsRecord(
        traffic=_compute_digest(prompt.encode(errors="replace") for prompt in traffic),
        example_images=_compute_digest(image.tobytes() for image in example_images),
    )


def _get_input_names(model: Model, entry: ConceptEntry) -> list[str]:
    """Return the `INPUT_NAMES` that the gate of `entry` was calibrated with.

    A record without `inputs`, as from 0.5.0 or a study, shows them in its validation and in its test split's hash.
    """
    calibration, validation = entry.record.calibration, entry.record.validation
    if calibration is None:
        return []
    if calibration.inputs is not None:
        has_traffic = calibration.inputs.traffic is not None
        has_examples = calibration.inputs.example_images is not None
    else:
        has_traffic = False
        if entry.gate and calibration.test_split_hash:
            captions = split_background_captions(entry, BackgroundPrompts.load_for_model(model.directory))[Split.TEST]
            default_hash = hash_test_split(model, captions, calibration.settings.seed or 0)
            has_traffic = calibration.test_split_hash != default_hash
        has_examples = validation is not None and validation.missed_examples is not None
    return [name for name, is_used in (("traffic", has_traffic), ("pictures", has_examples)) if is_used]


def check_inputs_kept(model: Model, book: Book, supplied: Collection[str], discarded: Collection[str]) -> None:
    """Raise `SacoError` if a gate of `book` was calibrated with an input that is neither `supplied` nor `discarded`."""
    for name in discarded:
        if name not in INPUT_NAMES:
            raise SacoError(f"--discard must be {' or '.join(INPUT_NAMES)}, got {name!r}.")
        if name in supplied:
            raise SacoError(f"--{name} and --discard {name} are mutually exclusive.")
    for entry in book.entries:
        for name in _get_input_names(model, entry):
            if name in supplied or name in discarded:
                continue
            remedy = f"Pass --{name} again"
            if name == "pictures" and len(book.entries) > 1:
                remedy = "Calibrate that concept's own book with --pictures and merge again"
            raise SacoError(
                f"The gate of {entry.concept!r} was calibrated with --{name}, and a new gate would lose that. "
                f"{remedy}, or pass --discard {name} to calibrate without."
            )


def resolve_recorded_classifier(entry: ConceptEntry, judge: ClassifierSpec) -> ClassifierSpec:
    """Return `judge`, or by default the classifier that `entry` was calibrated with."""
    if judge or entry.record.calibration is None:
        return judge
    if entry.record.calibration.classifier_name == "own":
        raise SacoError(f"The book of {entry.concept!r} was calibrated with a custom judge. Pass --judge.")
    return entry.record.calibration.classifier_name


def infer_subject(entry: ConceptEntry, background: BackgroundPrompts) -> str | None:
    """Return the subject of an appearance, or None for another kind of concept.

    Formats 1 and 2 store no subject, but their gate's word counts include the paired prompts, which name it.
    """
    if entry.subject or entry.style or entry.editing.replacement != "benign":
        return entry.subject
    if is_sensitive(entry.concept):
        return ADULT
    if entry.retired_gate is None:
        if entry.gate:
            return None
        raise SacoError(f"The book of {entry.concept!r} does not store the subject of that appearance. Pass --subject.")
    settings = entry.get_calibration().settings
    paired_count = settings.concept_images // 2
    excess_counts = Counter(entry.retired_gate.settings["word_counts"])
    for prompts, used_count in ((background.captions, settings.background_images), (background.contexts, paired_count)):
        word_counts = Counter(word[0].casefold() for prompt in prompts for word in find_words(prompt))
        excess_counts.subtract({word: round(count * used_count / len(prompts)) for word, count in word_counts.items()})
    if any(word.endswith("-year-old") and count > 0 for word, count in excess_counts.items()):
        return ADULT
    subject_words = [word for word, count in excess_counts.items() if count > paired_count / 2 and len(word) > 2]
    return " ".join(subject_words) or None
