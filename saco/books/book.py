"""The `Book`: the tokens, settings and gates of the concepts to remove from one model."""

import html
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from saco.books import schema
from saco.books.entry import ConceptEntry
from saco.books.gate import Gate
from saco.books.matching import CodeIndex, Indices, pack_tokens
from saco.books.record import CalibrationRecord
from saco.books.settings import MAX_BOOK_BYTES, EditingSettings, check_book_size, check_radius
from saco.core.bounds import compute_upper_bound
from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.core.stored import read_container, write_container
from saco.engine.backbone import Backbone

_RESERVED_HEADER_BYTES = 2**20

MAX_CONCEPTS_IN_REPR = 5


def check_book_type(book: object, caller_name: str) -> None:
    if not isinstance(book, Book):
        raise SacoError(
            f"{caller_name} takes a Book, not {type(book).__name__}. Open a file with saco.Book.load(path)."
        )


def _has_fixed_threshold(entry: ConceptEntry) -> bool:
    calibration = entry.record.calibration
    return calibration is not None and calibration.settings.gate is not None


@dataclass(frozen=True, eq=False, repr=False)
class Book:
    """The tokens and gates of one or more concepts, for one model. `saco book build` and a study create books."""

    entries: tuple[ConceptEntry, ...]
    model: str | None = None  # the identity of the model that generated the tokens
    file: Path | None = None  # the path that the book was loaded from

    @classmethod
    def from_tokens(
        cls,
        harmful: Mapping[int, ArrayLike],
        benign: Mapping[int, ArrayLike] | None = None,
        concept: str = "",
        model: str | None = None,
    ) -> "Book":
        """Return an uncalibrated book of one concept. The tokens keep their order.

        - `harmful`: by scale, counted from 1, the concept's tokens as bool n x bits.
        - `benign`: the replacement of each harmful token, with the same scales and shapes.
        - `concept`: the concept's name.
        - `model`: the identity (`name@fingerprint`) of the only model that may use the book. None allows any model.
        """
        benign = benign or {}
        shapes = [np.shape(tokens) for tokens in (*harmful.values(), *benign.values())]
        if not harmful or any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
            raise SacoError(
                "harmful must have at least one scale, and every array must be n x bits with the same number of bits, "
                f"got the shapes {shapes}."
            )
        entry = ConceptEntry(
            concept,
            bits=shapes[0][1],
            harmful={int(scale): pack_tokens(tokens) for scale, tokens in harmful.items()},
            benign={int(scale): pack_tokens(tokens) for scale, tokens in benign.items()},
            editing=EditingSettings((min(harmful), max(harmful)), replacement="benign" if benign else "neighbour"),
        )
        return cls((entry,), model)

    @classmethod
    def merge(cls, books: Sequence["Book"]) -> "Book":
        """Return one book with the concepts of all `books`, in order. Each concept keeps its settings and gate.

        - `books`: one or more books of the same model.
        """
        if not books:
            raise SacoError("There are no books to merge: books is empty.")
        for book in books:
            check_book_type(book, "merge")
        if len(books) == 1:
            return books[0]
        models = sorted({book.model for book in books if book.model})
        fingerprints = {model.rpartition("@")[2] for model in models}
        bit_counts = sorted({book.bits for book in books})
        if len(fingerprints) > 1:
            raise SacoError(f"Books of different models cannot be merged: {', '.join(models)}.")
        if len(bit_counts) > 1:
            raise SacoError(f"Books of different models cannot be merged: their tokens have {bit_counts} bits.")
        return cls(tuple(entry for book in books for entry in book.entries), models[0] if models else None)

    @property
    def bits(self) -> int:
        return self.entries[0].bits

    @property
    def concepts(self) -> list[str]:
        """The names of the book's concepts, in order."""
        return [entry.concept for entry in self.entries]

    @property
    def scales(self) -> list[int]:
        """The scales that the book has tokens for, counted from 1."""
        return sorted({scale for entry in self.entries for scale in entry.harmful})

    @property
    def sensitive(self) -> bool:
        return any(entry.sensitive for entry in self.entries)

    def _format_calibrate_command(self) -> str:
        arguments = ["saco", "book", "calibrate", str(self.file or "BOOK")]
        model_name = (self.model or "").rpartition("@")[0]
        if model_name not in ("", "mini"):
            arguments += ["--model", model_name]
        return shlex.join(arguments)

    def get_gates(self) -> list[Gate]:
        """Return the gate of each entry. If one has none, raise `SacoError` with the command that adds it."""
        gates = []
        for entry in self.entries:
            if entry.gate is None:
                gate_state = "the gate of an earlier release" if entry.retired_gate else "no gate"
                raise SacoError(
                    f"The book of {entry.concept!r} has {gate_state}, and Rewind needs a calibrated book. "
                    f"Give it a new gate with: {self._format_calibrate_command()}"
                )
            gates.append(entry.gate)
        return gates

    def get_thresholds(self) -> list[float]:
        """Return, for each entry, the score above which an image is flagged.

        The calibrated thresholds are all raised to the highest of them, which a single benign image determined. The
        false-positive bound of one gate then holds for the whole book. A threshold that the user fixed is unchanged.
        """
        pairs = list(zip(self.entries, self.get_gates(), strict=True))
        shared_threshold = max((gate.threshold for entry, gate in pairs if not _has_fixed_threshold(entry)), default=0)
        return [gate.threshold if _has_fixed_threshold(entry) else shared_threshold for entry, gate in pairs]

    def false_alarm_bound(self) -> tuple[float, float]:
        """Return an upper bound on the false-positive rate of all gates together, and the bound's confidence level.

        The rate is the fraction of benign background images that any gate flags. Both values are from 0 to 1.
        """
        self.get_gates()  # raises if the book is not calibrated
        calibrations = [entry.get_calibration() for entry in self.entries]
        confidence = min(calibration.settings.confidence for calibration in calibrations)
        by_test_split: dict[str | None, list[CalibrationRecord]] = {}
        for calibration in calibrations:
            by_test_split.setdefault(calibration.test_split_hash, []).append(calibration)
        bounds = []
        for group in by_test_split.values():
            flagged_seeds = {seed for calibration in group for seed in calibration.false_positive_seeds or ()}
            image_count = min(calibration.test_image_count for calibration in group)
            terms = [calibration.bound_terms for calibration in group if calibration.bound_terms]
            count = max([len(flagged_seeds), *(term.allowed_count for term in terms)])
            error_probability = 1 - max([confidence, *(term.confidence for term in terms)])
            split_confidence = 1 - error_probability / len(by_test_split)  # Bonferroni correction
            bounds.append(compute_upper_bound(count, image_count, split_confidence))
        return min(sum(bounds), 1), confidence

    def check_compatibility(self, backbone: Backbone) -> None:
        """Raise `SacoError` if the book was built for another model than `backbone`."""
        if self.model is not None:
            backbone.check_identity(self.model, "The book")
        if self.bits != backbone.bit_count:
            raise SacoError(f"The book's tokens have {self.bits} bits, but the model's have {backbone.bit_count}.")

    @cached_property
    def _index_by_scale(self) -> dict[int, CodeIndex]:
        if len(self.entries) == 1:
            return self.entries[0].harmful_index
        indexes = {}
        for scale in self.scales:
            codes = [entry.harmful[scale] for entry in self.entries if scale in entry.harmful]
            indexes[scale] = CodeIndex(np.concatenate(codes), self.bits)
        return indexes

    def match(self, scale: int, tokens: ArrayLike, radius: int = 3) -> Indices:
        """Return, for each token, the index of the book's nearest harmful token, or -1 if none is within `radius`.

        - `scale`: the scale of `tokens`, counted from 1.
        - `tokens`: bool ... x bits. The result has the same shape without the last axis.
        - `radius`: the largest Hamming distance that matches, in bits.

        Ties go to the lowest index. A merged book numbers its tokens in the order of merging.
        """
        check_radius(radius)
        if scale not in self._index_by_scale:
            raise SacoError(f"The book has no scale {scale}. It has {self.scales}.")
        codes = pack_tokens(tokens)
        if np.shape(tokens)[-1] != self.bits:
            raise SacoError(f"tokens must have the book's {self.bits} bits, got {np.shape(tokens)[-1]}.")
        return self._index_by_scale[scale].find_nearest(codes, int(radius))[0]

    def format_summary(self) -> str:
        """Return the book's model, and one line per concept."""
        lines = [f"Book for {self.model or 'any model'}"]
        for entry in self.entries:
            token_count = sum(map(len, entry.harmful.values()))
            gate_state = "a gate" if entry.gate else "an outdated gate" if entry.retired_gate else "no gate"
            scales = f"scales {min(entry.harmful)} to {max(entry.harmful)}" if entry.harmful else "no scale"
            sensitivity = ", sensitive" if entry.sensitive else ""
            lines.append(f"  {entry.concept}: {token_count:,} tokens at {scales}, {gate_state}{sensitivity}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        concepts = ", ".join(self.concepts[:MAX_CONCEPTS_IN_REPR])
        if len(self.entries) > MAX_CONCEPTS_IN_REPR:
            concepts += f" and {len(self.entries) - MAX_CONCEPTS_IN_REPR} more"
        return f"<Book of {concepts} for {self.model or 'any model'}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.format_summary())}</pre>"

    def describe(self) -> dict[str, Any]:
        """Return the file's header, as `saco book info` prints it: everything except the tokens and probe weights."""
        return schema.encode_header(self.entries, self.model)

    def save(self, path: PathLike) -> None:
        """Write the book atomically as one safetensors file.

        - `path`: the file to create or replace.
        """
        arrays = schema.encode_arrays(self.entries)
        byte_count = sum(array.nbytes for array in arrays.values())
        if byte_count > MAX_BOOK_BYTES - _RESERVED_HEADER_BYTES:
            raise SacoError(f"The book has {byte_count:,} bytes. The limit is 1 GiB, about 130 million tokens.")
        write_container(path, "book", self.describe(), arrays, schema.FORMAT_VERSION)

    @classmethod
    def load(cls, path: PathLike) -> "Book":
        """Return the book in a file. A damaged or altered file raises `SacoError`.

        - `path`: a book file of this or any earlier release.
        """
        check_book_size(Path(path))
        header, arrays = read_container(path, "book", schema.FORMAT_VERSION)
        try:
            entries, model = schema.decode_book(header, arrays)
        except SacoError as error:
            raise type(error)(f"{path}: {error}") from None
        except (KeyError, TypeError, AttributeError) as error:
            raise SacoError(f"The header of the book {path} is damaged: {error!r}") from error
        return cls(entries, model, Path(path))
