"""SaCo (the paper's Algorithm 2): replacement of the sampled tokens that match a book's harmful tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from saco.books.book import Book, check_book_type
from saco.books.entry import ConceptEntry
from saco.books.masks import Mask, resize_mask
from saco.books.matching import Codes, compute_hamming_distance, get_search_device, pack_tokens, unpack_codes
from saco.books.settings import Donor, EditingSettings, Replacement, check_radius
from saco.core.errors import SacoError
from saco.engine.backbone import Backbone
from saco.engine.hooks import Step
from saco.engine.method import Method
from saco.methods.base import Materials, Needs, Recipe

WINDOW_RADIUS_WEIGHT = 128  # exceeds any Hamming distance, so that the window's radius is compared first


class _ConceptMatch(NamedTuple):
    """The result of one concept's search at one scale. The arrays are B x h x w."""

    entry: ConceptEntry
    settings: EditingSettings
    nearest_indices: NDArray[np.integer]  # of the nearest harmful token, or -1 if none is within the radius
    distances: NDArray[np.integer]
    is_flagged: Mask


def select_donor_codes(codes: Codes, is_flagged: Mask, is_target: Mask, donor: Donor) -> Codes:
    """Return the unflagged code that replaces each `is_target` position of an h x w map, in row-major order."""
    target_rows, target_columns = is_target.nonzero()
    donor_rows, donor_columns = (~is_flagged).nonzero()
    row_offsets = abs(target_rows[:, None] - donor_rows)
    column_offsets = abs(target_columns[:, None] - donor_columns)
    donor_codes = codes[~is_flagged]
    if donor == "spatial":
        costs = row_offsets**2 + column_offsets**2
    else:
        bit_distances = compute_hamming_distance(codes[is_target][:, None], donor_codes)
        costs = np.maximum(row_offsets, column_offsets) * WINDOW_RADIUS_WEIGHT + bit_distances
    return donor_codes[costs.argmin(1)]


def _resolve_settings(entry: ConceptEntry, calibrated: bool, overrides: Mapping[str, Any]) -> EditingSettings:
    defaults = entry.calibrated if calibrated else entry.editing
    if defaults is None:
        raise SacoError(f"calibrated is True, but the book of {entry.concept!r} has not been calibrated.")
    settings = replace(defaults, **overrides)
    first_scale, last_scale = settings.scales
    if first_scale < min(entry.harmful) or last_scale > max(entry.harmful):
        raise SacoError(
            f"scales must be within {sorted(entry.harmful)}, the scales of the book of {entry.concept!r}, "
            f"got {first_scale} to {last_scale}."
        )
    if settings.replacement == "benign" and not entry.benign:
        raise SacoError(
            f"replacement='benign' needs benign tokens, but the book of {entry.concept!r} was built without paired "
            "prompts. Use replacement='neighbour'."
        )
    return settings


class SaCo(Method):
    """The paper's method: replaces each sampled token that is within `radius` bits of a harmful token of the book.

    - `book`: the book of the concepts to remove.
    - `calibrated`: take the defaults of the settings below from calibration, instead of the book's editing settings.
    - `radius`: the maximum Hamming distance of a match, in bits.
    - `scales`: the first and last scale to edit, counted from 1.
    - `replacement`: "benign" uses the book's paired benign token, and "neighbour" an unflagged token of the same map.
    - `donor`: which neighbour. "code" is the nearest in bits within the smallest window that has an unflagged token,
      and "spatial" is the nearest in position.
    - `cross_scale`: flag only the tokens that overlap a flagged token of the previous scale.
    """

    def __init__(
        self,
        book: Book,
        *,
        calibrated: bool = False,
        radius: int | None = None,
        scales: tuple[int, int] | None = None,
        replacement: Replacement | None = None,
        donor: Donor | None = None,
        cross_scale: bool | None = None,
    ) -> None:
        check_book_type(book, "SaCo")
        arguments = {
            "radius": radius,
            "scales": scales,
            "replacement": replacement,
            "donor": donor,
            "cross_scale": cross_scale,
        }
        overrides = {name: value for name, value in arguments.items() if value is not None}
        self.book = book
        self.settings = [_resolve_settings(entry, calibrated, overrides) for entry in book.entries]

    def prepare(self, backbone: Backbone) -> Backbone:
        self.book.check_compatibility(backbone)
        first_scale = max(settings.scales[0] for settings in self.settings)
        if first_scale > backbone.scale_count:
            raise SacoError(f"The book starts at scale {first_scale}, but the model has {backbone.scale_count} scales.")
        return backbone

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        active_concepts = [
            (entry, settings)
            for entry, settings in zip(self.book.entries, self.settings, strict=True)
            if settings.scales[0] <= step.scale <= settings.scales[1] and step.scale in entry.harmful
        ]
        if not active_concepts:
            return tokens
        codes, device = pack_tokens(tokens.cpu().numpy()), get_search_device(tokens)
        matches = [self._match_concept(step, entry, settings, codes, device) for entry, settings in active_concepts]
        concept_flags = np.stack([match.is_flagged for match in matches])
        is_flagged = step.memory[self] = concept_flags.max(0)
        # In a merged book, the concept with the nearest harmful token decides how a token is replaced.
        nearest_concepts = np.where(concept_flags, [match.distances for match in matches], np.inf).argmin(0)

        edited = codes.copy()
        for concept_index, match in enumerate(matches):
            is_target = is_flagged & (nearest_concepts == concept_index)
            if match.settings.replacement == "benign":
                edited[is_target] = match.entry.benign[step.scale][match.nearest_indices[is_target]]
                continue
            for row in np.flatnonzero(is_target.any((1, 2))):
                if is_flagged[row].all():
                    step.stuck.add(int(row))
                else:
                    donor_codes = select_donor_codes(codes[row], is_flagged[row], is_target[row], match.settings.donor)
                    edited[row][is_target[row]] = donor_codes
        return torch.from_numpy(unpack_codes(edited, self.book.bits)).to(tokens.device)

    def _match_concept(
        self, step: Step, entry: ConceptEntry, settings: EditingSettings, codes: Codes, device: torch.device | None
    ) -> _ConceptMatch:
        indices, distances = entry.harmful_index[step.scale].find_nearest(codes, int(settings.radius), device)
        is_flagged = indices >= 0
        if settings.cross_scale and step.scale > settings.scales[0] and self in step.memory:
            is_flagged &= resize_mask(step.memory[self], codes.shape[1:])
        return _ConceptMatch(entry, settings, indices, distances, is_flagged)


@dataclass(frozen=True)
class SacoRecipe(Recipe):
    name = "saco"
    only_edits_tokens = True

    calibrated: bool = False
    radius: int | None = None
    scales: tuple[int, int] | None = None
    replacement: Replacement | None = None
    donor: Donor | None = None
    cross_scale: bool | None = None

    def __post_init__(self) -> None:
        check_radius(self.radius or 0)

    def needs(self) -> Needs:
        return Needs(book="calibrated" if self.calibrated else "collected")

    def check(self, scales: tuple[int, int], has_twins: bool) -> None:
        first_scale, last_scale = scales
        if self.scales and not first_scale <= self.scales[0] <= self.scales[1] <= last_scale:
            raise SacoError(
                f"a method edits scales {list(self.scales)}, outside the book's {first_scale} to {last_scale}."
            )
        if self.replacement == "benign" and not has_twins:
            raise SacoError("a method's replacement is 'benign', which needs a 'twin'.")

    def build(self, given: Materials) -> Method:
        return SaCo(given.the_book(), **self.get_settings())
