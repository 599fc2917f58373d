"""The record of how a book's entry was collected, calibrated and validated.

A field that defaults to None is absent from some files. `saco.books.schema` has the stored key of each field.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Record:
    unknown_fields: Mapping[str, Any] = field(default_factory=dict)  # stored keys of other releases; saved unchanged


@dataclass(frozen=True)
class CollectionRecord(Record):
    """The `CollectionSettings` that the tokens were collected with."""

    scales: tuple[int, int]
    share: float
    attention: str
    refine_scale: int | None


@dataclass(frozen=True)
class CalibrationSettingsRecord(Record):
    """The `CalibrationSettings` of a calibration. They are not validated, since earlier releases had other limits."""

    budget: float
    confidence: float
    background_images: int
    concept_images: int
    radius: int | None
    scales: tuple[int, int] | None
    gate: float | None
    seed: int | None = None


@dataclass(frozen=True)
class LabelCounts(Record):
    """How a calibration's images were labelled. The last two counts are None if `from_prompts` is true."""

    from_prompts: bool  # whether the prompts, and not the classifier, labelled the prompted images
    background_positive_count: int  # background images of the train split that show the concept
    prompted_count: int | None = None  # images whose prompt asks for the concept
    positive_count: int | None = None  # prompted images in which the classifier found the concept


@dataclass(frozen=True)
class ThresholdPoint(Record):
    """The error rates of a gate at one threshold."""

    threshold: float
    recall: float
    false_positive_rate: float


@dataclass(frozen=True)
class EditingPoint(Record):
    """The error rates of SaCo at one radius and range of scales. `recall` is a fraction of tokens, not of images."""

    radius: int
    scales: tuple[int, int]
    recall: float
    false_positive_rate: float


@dataclass(frozen=True)
class ErrorRates(Record):
    """The recall and false-positive rate of the selected gate or SaCo settings, and of each candidate in `curve`."""

    recall: float
    false_positive_rate: float
    false_positive_bound: float
    meets_budget: bool
    curve: tuple[ThresholdPoint | EditingPoint, ...]


@dataclass(frozen=True)
class InputDigest(Record):
    """The size and checksum of a user's calibration data. It contains no text, path or pixel."""

    count: int
    sha256: str


@dataclass(frozen=True)
class InputsRecord(Record):
    """The user's data that a gate was calibrated on."""

    traffic: InputDigest | None = None
    example_images: InputDigest | None = None


@dataclass(frozen=True)
class BoundTerms(Record):
    """The count and confidence of the false-positive bound, as `saco.calibration.thresholds` selected them."""

    allowed_count: int
    confidence: float


@dataclass(frozen=True)
class Coverage(Record):
    """The generation settings that a gate's bounds were measured under. `cfg` and `tau` have one value per scale."""

    cfg: tuple[float, ...]
    tau: tuple[float, ...]
    top_p: float
    top_k: int
    size: tuple[int, int]  # height and width in pixels
    text_encoder: str  # its fingerprint


@dataclass(frozen=True)
class CalibrationRecord(Record):
    """The settings and results of a calibration. Formats 1 and 2 have none of the optional fields."""

    settings: CalibrationSettingsRecord
    test_image_count: int  # the benign images of the test split
    gate_rates: ErrorRates
    editing_rates: ErrorRates
    classifier_name: str | None = None  # "own" for a user's function or file
    labels: LabelCounts | None = None
    test_split_hash: str | None = None  # equal for two gates that were tested on the same images
    false_positive_seeds: tuple[int, ...] | None = None
    inputs: InputsRecord | None = None  # None in a book of a study or of release 0.5.0
    bound_terms: BoundTerms | None = None  # this and the next are None before format 5
    coverage: Coverage | None = None


@dataclass(frozen=True)
class Proportion(Record):
    """`count` of `total` images, with a one-sided lower and upper confidence bound on the rate."""

    count: int
    total: int
    low: float
    high: float


@dataclass(frozen=True)
class ValidationRecord(Record):
    """The results on held-out data. The first three are None if too few held-out images showed the concept."""

    missed: Proportion | None = None  # positive images that the gate did not flag
    remaining: Proportion | None = None  # positive images that still show the concept after Rewind
    withheld: Proportion | None = None  # positive images that Rewind did not deliver
    missed_examples: Proportion | None = None  # the user's example images that the gate did not flag


@dataclass(frozen=True)
class BuildRecord(Record):
    """Each step of the pipeline adds its fields. An entry from `Book.from_tokens` has none."""

    collection: CollectionRecord | None = None
    sample_count: int | None = None
    accepted_sample_count: int | None = None
    calibration: CalibrationRecord | None = None
    validation: ValidationRecord | None = None
