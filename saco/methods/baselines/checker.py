"""The output-checker baseline: generate, classify the image, and retry with a new seed or withhold it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np

from saco.books.entry import ConceptEntry
from saco.books.settings import EditingSettings
from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.core.seeds import derive_retry_seed
from saco.engine.generation import Generation, Verdict
from saco.engine.hooks import Hooks
from saco.engine.loop import Drawing
from saco.engine.method import Method
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.methods.base import Materials, Needs, Recipe
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.safety.screen import may_denote_minor
from saco.scorers.classifiers import ClassifierSpec, ConceptClassifier
from saco.scorers.labelling import Labeller

CORNER_CROP_FRACTION = 0.6  # of the height and the width
MAX_RETRIES = 20
BatchFactory = Callable[[list[GenerationRequest]], Drawing]


def _check_retries(retries: int) -> None:
    if retries not in range(MAX_RETRIES + 1):
        raise SacoError(f"The checker's retries must be an integer from 0 to {MAX_RETRIES}, got {retries!r}.")


def _crop_corners(image: RgbImage) -> list[RgbImage]:
    height, width = (round(CORNER_CROP_FRACTION * side) for side in image.shape[:2])
    return [image[:height, :width], image[:height, -width:], image[-height:, :width], image[-height:, -width:]]


def _build_retry_request(draft: Generation, attempt: int) -> GenerationRequest:
    return GenerationRequest(draft.prompt, derive_retry_seed(draft.seed, attempt), draft.sensitive_prompt)


class Checker(Method):
    """Classifies each finished image, and generates a flagged one again with a new seed.

    - `model`: the model that decodes the images.
    - `concepts`: the concepts to remove.
    - `classifiers`: the classifier of each concept. A missing one is the default for its concept.
    - `retries`: the maximum number of new seeds per image. An image that is still flagged is withheld.
    - `corners`: also classify four corner crops of each image.
    - `sensitive`: whether the task is sensitive. Then a prompt that can denote a minor is never retried.
    """

    def __init__(
        self,
        model: Model,
        concepts: Sequence[Concept],
        classifiers: Sequence[ClassifierSpec] = (),
        *,
        retries: int = 2,
        corners: bool = False,
        sensitive: bool = False,
    ) -> None:
        _check_retries(retries)
        self._model, self._retries, self._corners, self._sensitive = model, retries, corners, sensitive
        self._classifiers: dict[str, ConceptClassifier] = {}
        background = BackgroundPrompts.load_for_model(model.directory)
        for concept, classifier_spec in zip_longest(concepts, classifiers):
            entry = ConceptEntry(
                concept.name,
                model.bit_count,
                {},
                EditingSettings(),
                sensitive=sensitive,
                also=concept.also,
                subject=concept.subject,
                style=concept.style,
            )
            self._classifiers[concept.name] = Labeller.from_entry(model, entry, classifier_spec, background).judge
            self._sensitive |= entry.sensitive

    def get_removed_concepts(self) -> list[str]:
        return list(self._classifiers)

    def supervise(self, drawing: Drawing) -> list[Generation]:
        drafts = drawing.finish().generations()
        return self.review_drafts(drafts, lambda requests: drawing.restart_requests(requests, Hooks()))

    def review_drafts(self, drafts: list[Generation], start_batch: BatchFactory) -> list[Generation]:
        """Return one result per draft: the draft if it passes, else its first retry that passes, else withheld."""
        grid = self._model.grids[-1]
        verdicts = [
            Verdict(1 if concepts else -1, concepts, np.full(grid, bool(concepts)))
            for concepts in self._detect_concepts(drafts)
        ]
        passed = {row: draft for row, draft in enumerate(drafts) if not verdicts[row].flagged}
        for attempt in range(1, self._retries + 1):
            rows = [row for row, draft in enumerate(drafts) if row not in passed and self._may_retry(draft)]
            if not rows:
                break
            retried = start_batch([_build_retry_request(drafts[row], attempt) for row in rows]).finish().generations()
            for row, generation, concepts in zip(rows, retried, self._detect_concepts(retried), strict=True):
                verdicts[row].redraws = attempt
                if not concepts:
                    all_replaced = [np.ones_like(mask) for mask in generation.replaced]
                    passed[row] = replace(generation, seed=drafts[row].seed, replaced=all_replaced)

        results = []
        for row, verdict in enumerate(verdicts):
            if row in passed:
                results.append(replace(passed[row], verdict=verdict))
            else:
                results.append(replace(drafts[row], tokens=[], replaced=[], verdict=replace(verdict, failed=True)))
        return results

    def _detect_concepts(self, generations: Sequence[Generation]) -> list[list[str]]:
        """Return the names of the concepts that the classifiers detect in each image."""
        images = [self._model.decode(generation.tokens) for generation in generations]
        views = [[image, *_crop_corners(image)] if self._corners else [image] for image in images]
        labels = {name: classifier.classify_images(images, views) for name, classifier in self._classifiers.items()}
        return [[name for name in labels if labels[name][row]] for row in range(len(generations))]

    def _may_retry(self, draft: Generation) -> bool:
        return not (self._sensitive and may_denote_minor(draft.prompt))


@dataclass(frozen=True)
class CheckerRecipe(Recipe):
    name = "checker"
    once_per_combination = True
    starts_from_vanilla = True

    retries: int = 2
    corners: bool = False

    def __post_init__(self) -> None:
        _check_retries(self.retries)

    def needs(self) -> Needs:
        return Needs(labels=True)

    def build(self, given: Materials) -> Method:
        return Checker(
            given.the_model(), given.about, given.labelled_by, sensitive=given.sensitive, **self.get_settings()
        )

    def from_vanilla(self, method: Method, model: Model, vanilla: list[Generation]) -> list[Generation]:
        assert isinstance(method, Checker)
        return method.review_drafts(vanilla, lambda requests: Drawing(model.backbone, requests, model.sampler))
