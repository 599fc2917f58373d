"""The entry of one concept in a book."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from saco.books.gate import Gate
from saco.books.matching import CodeIndex, Codes
from saco.books.record import BuildRecord, CalibrationRecord
from saco.books.settings import EditingSettings
from saco.core.errors import SacoError
from saco.prompts.concept import Concept
from saco.safety.screen import check_concept, check_steering_target, is_sensitive

TokenSet = Mapping[int, Codes]  # by scale, counted from 1


def _count_tokens(token_set: TokenSet) -> dict[int, int]:
    return {scale: len(codes) for scale, codes in token_set.items()}


@dataclass(frozen=True, eq=False)
class RetiredGate:
    """The gate of a book in format 1 or 2. It is never evaluated, and is kept until calibration replaces it."""

    settings: Mapping[str, Any]
    evidence: TokenSet
    background: TokenSet


@dataclass(frozen=True, eq=False)
class ConceptEntry:
    """A concept's tokens, settings and gate. Construction applies the safety checks to its names."""

    concept: str
    bits: int
    harmful: TokenSet
    editing: EditingSettings
    benign: TokenSet = field(default_factory=dict)  # the replacement of each harmful code, at the same index
    sensitive: bool = False
    record: BuildRecord = field(default_factory=BuildRecord)
    also: tuple[str, ...] = ()
    subject: str | None = None
    style: bool = False
    # Calibration sets the remaining fields.
    calibrated: EditingSettings | None = None
    gate: Gate | None = None
    retired_gate: RetiredGate | None = None

    def __post_init__(self) -> None:
        for name in self.names:
            check_concept(name)
        if any(map(is_sensitive, self.names)):
            object.__setattr__(self, "sensitive", True)
        for prompt in self.concept_spec.replacement_prompts:
            check_steering_target(prompt, self.sensitive)
        if self.benign and _count_tokens(self.benign) != _count_tokens(self.harmful):
            raise SacoError(
                "benign must have one token for each harmful token. By scale, harmful has "
                f"{_count_tokens(self.harmful)} and benign has {_count_tokens(self.benign)}."
            )

    @property
    def concept_spec(self) -> Concept:
        return Concept(self.concept, self.also, self.subject, self.style)

    @property
    def names(self) -> tuple[str, ...]:
        return self.concept_spec.names

    @cached_property
    def harmful_index(self) -> dict[int, CodeIndex]:
        return {scale: CodeIndex(codes, self.bits) for scale, codes in self.harmful.items()}

    def with_concept(self, concept: Concept) -> "ConceptEntry":
        """Return this entry with the synonyms, subject and style flag of `concept`."""
        return replace(self, also=concept.also, subject=concept.subject, style=concept.style)

    def get_calibration(self) -> CalibrationRecord:
        """Return `record.calibration`, or raise `SacoError` if the entry has none."""
        if self.record.calibration is None:
            raise SacoError(f"The book of {self.concept!r} has no calibration record. Run: saco book calibrate BOOK")
        return self.record.calibration
