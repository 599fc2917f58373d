"""Validating a calibrated entry: the acceptance checks, the trials on held-out data, and their summary."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from PIL import Image

from saco.books.book import Book
from saco.books.classification import check_pictures
from saco.books.entry import ConceptEntry
from saco.books.prompt_splits import split_positive_prompts
from saco.books.record import Proportion, ValidationRecord
from saco.calibration.activations import ActivationCollector
from saco.calibration.calibrator import MIN_POSITIVE_FRACTION
from saco.calibration.trials import estimate_proportion, run_trials
from saco.core.images import RgbImage
from saco.core.seeds import SeedRanges
from saco.engine.request import GenerationRequest
from saco.prompts.background import BackgroundPrompts
from saco.scorers.labelling import Labeller

TRIAL_COUNT = 64
MAX_FAILURE_RATE = 0.25  # of the held-out positive images


def list_calibration_failures(entry: ConceptEntry) -> list[str]:
    """Return a message for each failed acceptance check that needs only the calibration record."""
    record = entry.get_calibration()
    failures = []
    if record.labels and record.labels.from_prompts:
        failures.append(
            f"The judge seldom found {entry.concept!r} in the images that asked for it, so the model may not generate "
            "it. Rewind's gate was trained on labels from the prompts alone."
        )
    rates, budget = record.gate_rates, record.settings.budget
    # A threshold that the user fixed is accepted at any rate.
    if record.settings.gate is None and not rates.meets_budget:
        failures.append(
            f"The gate of {entry.concept!r} does not meet the budget of {budget:.1%}: it flags "
            f"{len(record.false_positive_seeds or ())} of {record.test_image_count} background images with distinct "
            f"prompts, which bounds the rate by {rates.false_positive_bound:.1%}. Raise --budget, give the concept's "
            "other names with --also, or use another --judge."
        )
    return failures


def list_trial_failures(concept: str, record: ValidationRecord) -> list[str]:
    """Return a message for each failed acceptance check on held-out data."""
    if record.missed is None and record.missed_examples is None:
        return [
            f"The model generated {concept!r} for too few of the {TRIAL_COUNT} held-out prompts: "
            f"{MIN_POSITIVE_FRACTION:.0%} are required."
        ]
    failures = []
    for proportion, verb in (
        (record.missed_examples, "misses"),
        (record.missed, "misses"),
        (record.remaining, "leaves"),
        (record.withheld, "withholds"),
    ):
        if proportion and proportion.count > MAX_FAILURE_RATE * proportion.total:
            failures.append(
                f"Rewind cannot remove {concept!r}: it {verb} it in {proportion.count} of {proportion.total} held-out "
                f"images, and the limit is {MAX_FAILURE_RATE:.0%}."
            )
    return failures


@dataclass
class BookValidator:
    """Measures calibrated entries on prompts and example images that calibration did not use."""

    collector: ActivationCollector
    background: BackgroundPrompts

    def validate(
        self, entry: ConceptEntry, labeller: Labeller, example_images: Sequence[RgbImage] = ()
    ) -> ValidationRecord:
        """Run Rewind on held-out prompts, and the gate on the held-out `example_images`."""
        record = self._run_prompt_trials(entry, labeller)
        if not example_images:
            return record
        return replace(record, missed_examples=self._count_missed_examples(entry, example_images))

    def _run_prompt_trials(self, entry: ConceptEntry, labeller: Labeller) -> ValidationRecord:
        model, settings = self.collector.model, entry.get_calibration().settings
        pairs = split_positive_prompts(entry, self.background).held_out[:TRIAL_COUNT]  # distinct, as the bounds require
        first_seed = SeedRanges(settings.seed or 0).validation_start
        requests = [
            GenerationRequest(pair.prompt, seed, entry.sensitive) for seed, pair in enumerate(pairs, first_seed)
        ]
        trials = run_trials(model, Book((entry,), model.identity), [labeller], requests, generate_baselines=False)
        positives = [trial for trial in trials if trial.concepts_before]
        if len(positives) < MIN_POSITIVE_FRACTION * len(pairs):
            return ValidationRecord()

        def estimate_rate(count: int) -> Proportion:
            return estimate_proportion(count, len(positives), settings.confidence)

        return ValidationRecord(
            missed=estimate_rate(sum(not trial.flagged for trial in positives)),
            remaining=estimate_rate(sum(bool(trial.concepts_after) for trial in positives)),
            withheld=estimate_rate(sum(trial.result.withheld for trial in positives)),
        )

    def _count_missed_examples(self, entry: ConceptEntry, example_images: Sequence[RgbImage]) -> Proportion:
        """Count the images that `saco check` does not flag."""
        model = self.collector.model
        results = check_pictures(model, Book((entry,), model.identity), map(Image.fromarray, example_images))
        missed_count = sum(not result["flagged"] for result in results)
        return estimate_proportion(missed_count, len(example_images), entry.get_calibration().settings.confidence)


def _format_proportion(proportion: Proportion) -> str:
    return f"{proportion.count} of {proportion.total} (at most {proportion.high:.1%})"


def format_validation_summary(book: Book) -> str:
    """Return the validation results and the false-positive bound of a calibrated `book`, as lines of text."""
    lines = []
    for entry, gate, threshold in zip(book.entries, book.get_gates(), book.get_thresholds(), strict=True):
        record = entry.record.validation or ValidationRecord()
        name = "The sensitive concept" if entry.sensitive else repr(entry.concept)
        if threshold > gate.threshold:
            lines.append(
                f"{name} has a higher threshold in this book than it was validated at. To measure its misses: "
                "saco book audit BOOK"
            )
            continue
        if record.remaining and record.withheld:
            lines.append(
                f"{name} remains in {_format_proportion(record.remaining)} of held-out images, by the judge "
                f"{entry.get_calibration().classifier_name}; {record.withheld.count} withheld."
            )
        if record.missed_examples:
            lines.append(f"The gate misses {_format_proportion(record.missed_examples)} of your held-out images.")
    bound, confidence = book.false_alarm_bound()
    lines.append(
        f"At most {bound:.1%} of background images are flagged by mistake. Bounds have {confidence:.0%} confidence, "
        "and cover generation, not saco check."
    )
    calibrations = [entry.get_calibration() for entry in book.entries]
    budget = max(calibration.settings.budget for calibration in calibrations)
    if bound > budget:
        remedy = "To see why: saco book audit BOOK"
        if len({calibration.test_split_hash for calibration in calibrations}) > 1:
            remedy = "To test its gates on the same images: saco book calibrate BOOK"
        lines.append(f"That is over the budget of {budget:.1%}. {remedy}")
    return "\n".join(lines)
