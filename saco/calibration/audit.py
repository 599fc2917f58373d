"""Auditing a book: its false negatives and false positives on a user's prompts."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from saco.books.book import Book
from saco.books.record import Proportion
from saco.books.schema import PROPORTION
from saco.calibration.trials import Trial, estimate_proportion, run_trials
from saco.calibration.user_inputs import resolve_recorded_classifier
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.prompts.background import BackgroundPrompts
from saco.scorers.classifiers import ClassifierSpec
from saco.scorers.labelling import Labeller

ONE_SIDED_CONFIDENCE = 0.975  # of each end of a 95% interval
RATE_NAMES = ("missed", "remains", "false_alarms", "withheld")  # keys of audit.json


def classify_fault(trial: Trial) -> str | None:
    """Return the `fault` of a trial as audit.json names it, or None if Rewind handled it correctly."""
    if trial.concepts_after:
        return "left" if trial.flagged else "missed"
    if trial.flagged and not trial.concepts_before:
        return "false_alarm"
    return "withheld" if trial.result.withheld else None


def estimate_rate_by_prompt(errors_by_prompt: Collection[Sequence[bool]]) -> Proportion:
    """Count the errors among all images. Images of one prompt are correlated, so the bounds count prompts."""
    error_count, image_count = sum(map(sum, errors_by_prompt)), sum(map(len, errors_by_prompt))
    prompt_count = len(errors_by_prompt)
    # The pooled rate as a count of prompts, rounded outward for each bound.
    equivalent_count = error_count * prompt_count / max(image_count, 1)
    low = estimate_proportion(math.floor(equivalent_count), prompt_count, ONE_SIDED_CONFIDENCE).low
    high = estimate_proportion(math.ceil(equivalent_count), prompt_count, ONE_SIDED_CONFIDENCE).high
    return Proportion(error_count, image_count, low, high)


def audit_gates(
    model: Model,
    book: Book,
    requests: Sequence[GenerationRequest],
    judge: ClassifierSpec,
    on_fault: Callable[[int, Trial, str], None],
) -> dict[str, Any]:
    """Return the fields of audit.json: each error rate with its 95% interval.

    `on_fault` is called with the index, the trial and the fault of each request that has one.
    """
    book.get_gates()  # raises if the book is not calibrated
    background = BackgroundPrompts.load_for_model(model.directory)
    labellers = [
        Labeller.from_entry(model, entry, resolve_recorded_classifier(entry, judge), background)
        for entry in book.entries
    ]
    # By prompt, whether each of its images had the error. Only the images that an error applies to are listed.
    outcomes: dict[str, dict[str, list[bool]]] = {name: {} for name in RATE_NAMES}
    for index, trial in enumerate(run_trials(model, book, labellers, requests, generate_baselines=True)):
        fault, errors = classify_fault(trial), dict[str, bool]()
        if trial.concepts_before or trial.concepts_after:
            errors |= {"missed": fault == "missed", "remains": fault in ("missed", "left")}
        else:
            errors["false_alarms"] = fault == "false_alarm"
        if trial.flagged:
            errors["withheld"] = trial.result.withheld
        for name, has_error in errors.items():
            outcomes[name].setdefault(requests[index].prompt, []).append(has_error)
        if fault:
            on_fault(index, trial, fault)
    return {
        "images": len(requests),
        "judges": sorted({labeller.judge.name for labeller in labellers}),
        **{name: PROPORTION.encode(estimate_rate_by_prompt(outcomes[name].values())) for name in RATE_NAMES},
    }
