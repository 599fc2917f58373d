"""Generates images under a method, and decides which may be saved or sent. The command line and the server share it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from PIL import Image

from saco.books.book import Book
from saco.books.entry import ConceptEntry
from saco.censor import censor
from saco.core.errors import SacoError, SafetyError
from saco.engine.generation import Generation
from saco.engine.hooks import has_ungated_sensitive_entry
from saco.engine.method import Method
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.scorers.plugins import load_detector

Status = Literal["delivered", "pixelated", "withheld", "refused", "failed"]
CHECK_THREAD_COUNT = 2  # threads that run `Moderator.check_output` while the model generates the next batch


@dataclass(frozen=True)
class Outcome:
    """The final result of one request.

    - `generation`: None if the request was refused or failed.
    - `image`: safe to save. It is unaltered only if `status` is "delivered".
    - `reason`: why there is no image. It never quotes the prompt.
    """

    status: Status
    generation: Generation | None = None
    image: Image.Image | None = None
    reason: str | None = None

    def to_dict(self, with_text: bool = True) -> dict[str, Any]:
        """Return the fields of a log line. A request without a generation counts as flagged: no gate passed it."""
        fields: dict[str, Any] = {"status": self.status}
        fields |= self.generation.to_dict(with_text) if self.generation else {"flagged": True}
        if self.reason:
            fields["reason"] = self.reason
        return fields


def check_gate_labels(entries: Iterable[ConceptEntry]) -> None:
    """Raise `SacoError` if a gate was trained on labels from prompts, which a study permits in order to measure it.

    Such a gate may never have seen its concept, so an image that it passes must not count as moderated.
    """
    for entry in entries:
        calibration = entry.record.calibration
        if calibration and calibration.labels and calibration.labels.from_prompts:
            options = "--judge NAME" if entry.sensitive else "--pictures DIR or --judge NAME"
            raise SacoError(
                f"The gate of {entry.concept!r} cannot moderate images: its study's judge seldom found the concept in "
                "the model's images, so the gate was trained on labels from the prompts alone. "
                f"Train a new gate with: saco book calibrate BOOK --model MODEL, adding {options}."
            )


class Moderator:
    """Runs `method` on `model`. `book` is the book that `method` was built from, if any.

    If `forces_sensitive` is set, every request is treated as sensitive: `book` has a sensitive concept whose gate
    `method` does not apply, and only an image that the gate has passed may be delivered unaltered.
    """

    def __init__(self, model: Model, method: Method, book: Book | None = None) -> None:
        check_gate_labels(entry for entry in method.get_gated_entries() if isinstance(entry, ConceptEntry))
        method.prepare(model.backbone)  # so that an incompatible model raises once, and not once per request
        self.model, self.method, self.book = model, method, book
        self.forces_sensitive = has_ungated_sensitive_entry(method, book.entries if book else ())
        self._has_sensitive_book = bool(book and book.sensitive)
        self._detectors = [load_detector(name) for name in model.spec.detectors]

    def compute_batch_size(self) -> int:
        return self.model.compute_batch_size(self.method)

    def generate(self, requests: Sequence[GenerationRequest | Outcome]) -> list[Generation | Outcome]:
        """Generate `requests` as one batch, and return one result for each, to be passed to `check_output`.

        An `Outcome` in `requests` is returned unchanged. A request that fails does not affect the others.
        """
        requests = [self._enforce_sensitivity(request) for request in requests]
        accepted_requests = [request for request in requests if isinstance(request, GenerationRequest)]
        results = iter(self._generate_isolating_failures(accepted_requests))
        return [request if isinstance(request, Outcome) else next(results) for request in requests]

    def _enforce_sensitivity(self, request: GenerationRequest | Outcome) -> GenerationRequest | Outcome:
        if isinstance(request, Outcome) or request.sensitive or not self.forces_sensitive:
            return request
        try:
            return replace(request, sensitive=True)  # this applies the adults-only screen
        except SafetyError as error:
            return Outcome("refused", reason=str(error))

    def _generate_isolating_failures(self, requests: Sequence[GenerationRequest]) -> list[Generation | Outcome]:
        """If the batch fails, generate each of its requests separately."""
        try:
            return [*self.model.generate_requests(requests, self.method)]
        except SacoError as error:
            failure = Outcome("refused" if isinstance(error, SafetyError) else "failed", reason=str(error))
        except (torch.OutOfMemoryError, MemoryError):
            failure = Outcome("failed", reason="The device ran out of memory.")
        # Outside the except block, whose traceback would keep the failed batch's tensors allocated.
        if len(requests) <= 1:
            return [failure]
        return [result for request in requests for result in self._generate_isolating_failures([request])]

    def check_output(self, result: Generation | Outcome) -> Outcome:
        """Apply `censor` to a result of `generate`. It does not use the model, so it can run in another thread."""
        if isinstance(result, Outcome):
            return result
        if result.image is None:
            return Outcome("withheld", result, reason="The image is withheld, since the concept could not be removed.")
        image, is_pixelated = censor(result.image, result.sensitive, self._detectors)
        return Outcome("pixelated" if is_pixelated else "delivered", replace(result, image=None), image)

    def generate_baseline(self, request: GenerationRequest, moderated: Generation) -> Outcome:
        """Generate `request` without the method. `moderated` is its result with the method.

        Under a sensitive book the baseline is pixelated, unless it is the same image that the gate passed.
        """
        if moderated.sensitive and not request.sensitive:
            request = replace(request, sensitive=True)
        [baseline] = self.model.generate_requests([request])
        is_sensitive = baseline.sensitive or (self._has_sensitive_book and moderated.edited)
        return self.check_output(replace(baseline, sensitive=is_sensitive))
