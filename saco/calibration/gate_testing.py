"""Measuring a gate's false positives on the test split, and selecting its threshold from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from saco.books.gate import Gate
from saco.books.prompt_splits import Split
from saco.books.settings import CalibrationSettings
from saco.calibration.activations import ActivationBatch, ActivationCollector
from saco.calibration.probe_training import Scores, compute_first_draft_scores
from saco.calibration.thresholds import (
    MAX_FIRST_THRESHOLD_WITH_NOISY_LABELS,
    ThresholdSelection,
    bound_threshold,
    plan_stages,
    select_threshold,
)
from saco.core.seeds import SeedRanges
from saco.engine.request import GenerationRequest
from saco.prompts.variations import list_phrases
from saco.scorers.labelling import Labeller


@dataclass(frozen=True)
class GateTester:
    """Tests one gate. `classifier_recall` is that of `labeller`, on images whose prompts name the concept."""

    gate: Gate
    collector: ActivationCollector
    labeller: Labeller
    classifier_recall: float
    sensitive: bool

    def run_test(
        self, settings: CalibrationSettings, captions: Sequence[str], is_eligible: Callable[[str], bool]
    ) -> tuple[ThresholdSelection, Scores, ActivationBatch]:
        """Return the gate's threshold, and the scores and images of the test split's benign images.

        Each image has its own prompt. The classifier labels only the images that might be flagged.
        """
        stages = list(plan_stages(settings.budget, settings.confidence, self.labeller.judge.has_noisy_labels))
        benign_scores: list[float] = []
        benign_batches = []

        def select() -> ThresholdSelection:
            scores = np.array(benign_scores[: stages[0].image_count])
            if settings.gate is not None:
                return bound_threshold(scores, settings.gate, settings.confidence)
            return select_threshold(scores, settings.budget, stages[0])

        def get_remaining_count() -> int:
            is_first_complete = len(stages) > 1 and len(benign_scores) >= stages[0].image_count
            if is_first_complete and settings.gate is None and select().bound > settings.budget:
                stages.pop(0)
            return stages[0].image_count - len(benign_scores)

        captions = list(dict.fromkeys(captions))
        first_seed = SeedRanges(settings.seed).background_starts[Split.TEST]
        # A classifier that rejects most background images is wrong, and must not make the bound trivial.
        exclusions_left = min(sum(map(is_eligible, captions)) // 2, stages[0].image_count)
        for batch in self.collector.generate_background(
            captions, first_seed, get_remaining_count, is_eligible, repeat=False
        ):
            scores = compute_first_draft_scores(self.gate, self.collector, batch)
            is_benign = np.ones(len(scores), bool)
            if rows := np.flatnonzero(scores > min(settings.gate or 0, 0)).tolist()[:exclusions_left]:
                is_benign[rows] = ~self._label_suspects(batch.select_rows(rows), scores[rows])
                exclusions_left -= int((~is_benign).sum())
            benign_scores += scores[is_benign].tolist()
            benign_batches.append(batch.drop_features().select_rows(np.flatnonzero(is_benign).tolist()))
        return select(), np.array(benign_scores), ActivationBatch.concatenate(benign_batches)

    def _label_suspects(self, batch: ActivationBatch, scores: Scores) -> NDArray[np.bool_]:
        """Return whether each background image shows the concept, or has a prompt that asks for it.

        A classifier with noisy labels misses some images of a synonym or a translation. If the score would cost a
        second stage, it is therefore also shown images of the prompt's phrase that `gate` scores highest.
        """
        is_positive, _ = self.labeller.label_images(batch.token_maps, [""] * batch.image_count)
        if self.labeller.judge.has_noisy_labels:
            for row in np.flatnonzero(~is_positive & (scores > MAX_FIRST_THRESHOLD_WITH_NOISY_LABELS)):
                phrase_request = self._select_phrase(batch.requests[row])
                is_positive[row] = self.labeller.is_requested_by(phrase_request, self.classifier_recall)
        return is_positive

    def _select_phrase(self, request: GenerationRequest) -> GenerationRequest:
        """Return the request for the phrase whose image scores highest, which omits the style and the other objects."""
        phrases = list_phrases(request.prompt, self.sensitive)
        if not phrases:
            return request
        batches = self.collector.generate_batches(phrases, request.seed, request.sensitive)
        scores = np.concatenate([compute_first_draft_scores(self.gate, self.collector, batch) for batch in batches])
        return request.with_prompt(phrases[scores.argmax()])
