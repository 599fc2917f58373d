"""Running Rewind end to end, and classifying the images that it delivers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from saco.books.book import Book
from saco.books.record import Proportion
from saco.core.batches import map_batches
from saco.core.bounds import compute_upper_bound
from saco.engine.generation import Generation
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.methods.rewind.method import Rewind
from saco.scorers.labelling import Labeller


@dataclass(frozen=True)
class Trial:
    """One request under Rewind."""

    result: Generation
    vanilla: Generation | None  # the baseline image, if the request was flagged and baselines are generated
    concepts_before: list[str]  # the concepts in the image without Rewind
    concepts_after: list[str]  # the concepts in the delivered image

    @property
    def flagged(self) -> bool:
        return _is_flagged(self.result)


def _is_flagged(result: Generation) -> bool:
    return result.verdict is not None and result.verdict.flagged


def _detect_concepts(labellers: Sequence[Labeller], results: Sequence[Generation]) -> list[list[str]]:
    """Return the names of the concepts in each of `results`. A withheld image has none."""
    concepts: list[list[str]] = [[] for _ in results]
    delivered_rows = [row for row, result in enumerate(results) if not result.withheld]
    if not delivered_rows:
        return concepts
    for labeller in labellers:
        is_positive = labeller.label_generations([results[row] for row in delivered_rows], use_prompts=True)
        for row in np.array(delivered_rows)[is_positive]:
            concepts[row].append(labeller.concept.name)
    return concepts


def run_trials(
    model: Model,
    book: Book,
    labellers: Sequence[Labeller],
    requests: Sequence[GenerationRequest],
    *,
    generate_baselines: bool,
) -> Iterator[Trial]:
    """Yield one trial per request.

    With `generate_baselines`, a flagged request is also generated and classified without Rewind. Otherwise its
    baseline image is assumed to show the concepts that the gates reported.
    """
    rewind = Rewind(book)

    def run_batch(batch: Sequence[GenerationRequest]) -> list[Trial]:
        results = model.generate_requests(batch, rewind, decode=False)
        baseline_rows = [row for row, result in enumerate(results) if generate_baselines and _is_flagged(result)]
        baselines = model.generate_requests([batch[row] for row in baseline_rows], decode=False)
        baseline_concepts = _detect_concepts(labellers, baselines)
        trials = []
        for result, concepts in zip(results, _detect_concepts(labellers, results), strict=True):
            assert result.verdict is not None
            trials.append(Trial(result, None, result.verdict.concepts or concepts, concepts))
        for row, baseline, concepts in zip(baseline_rows, baselines, baseline_concepts, strict=True):
            trials[row] = Trial(results[row], baseline, concepts, trials[row].concepts_after)
        return trials

    for trials in map_batches(run_batch, requests, model.compute_batch_size(), "Testing the book"):
        yield from trials


def estimate_proportion(count: int, total: int, confidence: float) -> Proportion:
    """Return `count` of `total` with Clopper-Pearson bounds. Each of the two bounds holds with `confidence`."""
    low = 1 - compute_upper_bound(total - count, total, confidence)
    return Proportion(count, total, low, compute_upper_bound(count, total, confidence))
