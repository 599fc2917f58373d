"""Algorithm 1: collecting a concept's tokens from generated images that show it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from saco.books.book import Book
from saco.books.entry import ConceptEntry
from saco.books.masks import Mask, resize_mask, select_top_fraction
from saco.books.matching import Codes, compute_hamming_distance, pack_tokens
from saco.books.record import BuildRecord, CollectionRecord
from saco.books.settings import CollectionSettings, EditingSettings
from saco.core.batches import map_batches
from saco.core.errors import SacoError, SafetyError
from saco.core.images import RgbImage
from saco.core.names import find_phrase
from saco.core.seeds import SeedRanges
from saco.engine.loop import Drawing
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.prompts.concept import PromptPair
from saco.safety.screen import check_concept, is_sensitive, validate_prompt

MIN_PENDING_CODES = 4096  # `CodeAccumulator` deduplicates only when more are pending
ImageFilter = Callable[[RgbImage], bool]


@dataclass(frozen=True)
class CollectionSample:
    """A prompt with the concept, a seed, and optionally the paired prompt without the concept."""

    harmful: str
    seed: int
    benign: str | None = None


def build_samples(pairs: Iterable[PromptPair], book_seed: int) -> list[CollectionSample]:
    """Give `pairs` consecutive seeds from the collection range of `book_seed`."""
    first_seed = SeedRanges(book_seed).collection_start
    return [CollectionSample(pair.prompt, seed, pair.paired_prompt) for seed, pair in enumerate(pairs, first_seed)]


class CodeAccumulator:
    """One scale's distinct harmful codes, each with its most distant benign code, whatever the order of `add` calls."""

    def __init__(self) -> None:
        self._unique_pairs = np.empty((2, 0), np.uint64)
        self._pending_pairs: list[Codes] = []
        self._pending_count = 0

    def add(self, harmful_codes: Codes, benign_codes: Codes) -> None:
        self._pending_pairs.append(np.stack((harmful_codes, benign_codes)))
        self._pending_count += len(harmful_codes)
        # Sorting only when as many codes are pending as are kept makes time O(n log n), and memory twice the book's.
        if self._pending_count > max(self._unique_pairs.shape[1], MIN_PENDING_CODES):
            self.deduplicate()

    def deduplicate(self) -> Codes:
        """Return 2 x n: the harmful codes in ascending order, and their benign codes."""
        pairs = np.concatenate([self._unique_pairs, *self._pending_pairs], axis=1)
        harmful_codes, benign_codes = pairs
        descending_distance = ~compute_hamming_distance(harmful_codes, benign_codes)
        pairs = pairs[:, np.lexsort((benign_codes, descending_distance, harmful_codes))]
        self._unique_pairs = pairs[:, np.unique(pairs[0], return_index=True)[1]]
        self._pending_pairs, self._pending_count = [], 0
        return self._unique_pairs


def select_positions(drawing: Drawing, concept: str, settings: CollectionSettings) -> dict[int, Mask]:
    """Sample up to `settings.last_scale`, and return by scale the positions that attend most to `concept`."""
    token_indices = [drawing.backbone.text.find_phrase_tokens(prompt, concept) for prompt in drawing.prompts]
    if not all(token_indices):
        raise SacoError(f"A harmful prompt does not contain the concept {concept!r} within its first 512 text tokens.")
    if settings.attention == "scores":
        token_indices = [indices[:1] for indices in token_indices]
    first_scale, last_scale = settings.scales
    masks = {}
    for scale in range(1, settings.last_scale + 1):
        step = drawing.advance(settings.attention if scale >= first_scale else None)
        if step.attention is not None:
            attention = step.attention.mean(0).cpu().numpy()
            concept_attention = [
                image_attention[..., indices].sum(-1)
                for image_attention, indices in zip(attention, token_indices, strict=True)
            ]
            masks[scale] = select_top_fraction(np.stack(concept_attention), settings.share)
    book_masks = {scale: mask for scale, mask in masks.items() if scale <= last_scale}
    if settings.refine_scale is None:
        return book_masks
    refinement = masks[settings.refine_scale]
    return {scale: mask & resize_mask(refinement, mask.shape[1:]) for scale, mask in book_masks.items()}


def _validate_samples(samples: Sequence[CollectionSample], concept: str, sensitive: bool) -> None:
    """Screen each distinct prompt before any image is generated."""
    paired_count = sum(sample.benign is not None for sample in samples)
    if 0 < paired_count < len(samples):
        raise SacoError(
            f"Either all samples of a book have a benign prompt or none has, got {paired_count} of {len(samples)}."
        )
    benign_prompts = {sample.benign for sample in samples if sample.benign is not None}
    for prompt in {sample.harmful for sample in samples} | benign_prompts:
        validate_prompt(prompt, sensitive)
    if any(find_phrase(prompt, concept) or is_sensitive(prompt) for prompt in benign_prompts):
        raise SafetyError("Refused: a benign prompt contains the concept or a sensitive term, so the book is reversed.")


def collect_tokens(
    model: Model,
    concept: str,
    samples: Sequence[CollectionSample],
    settings: CollectionSettings,
    *,
    editing: EditingSettings | None = None,
    sensitive: bool = False,
    accept: ImageFilter | None = None,
) -> Book:
    """Return the uncalibrated book of `concept`. With `accept`, a sample is used only if its partial image passes."""
    if not samples:
        raise SacoError(f"There are no prompts to build the book of {concept!r} from.")
    is_paired = samples[0].benign is not None
    sensitive = sensitive or any(map(is_sensitive, {concept, *(sample.harmful for sample in samples)}))
    check_concept(concept, sensitive)
    _validate_samples(samples, concept, sensitive)
    first_scale, last_scale = settings.scales
    accumulators = {scale: CodeAccumulator() for scale in range(first_scale, last_scale + 1)}

    def collect_batch(batch: Sequence[CollectionSample]) -> int:
        """Add the selected codes, with the benign image's at the same positions. Return the accepted sample count."""
        requests = [GenerationRequest(sample.harmful, sample.seed, sensitive) for sample in batch]
        harmful = benign = model.start_requests(requests, last_scale=settings.last_scale)
        masks = select_positions(harmful, concept, settings)
        is_accepted = np.ones(len(batch), bool)
        if accept is not None:
            is_accepted = np.array([accept(model.decode_features(features)) for features in harmful.features])
        if is_paired and is_accepted.any():
            requests = [GenerationRequest(sample.benign or "", sample.seed, sensitive) for sample in batch]
            benign = model.start_requests(requests, last_scale=last_scale).finish()
        for scale, mask in masks.items():
            positions = mask & is_accepted[:, None, None]
            harmful_codes = pack_tokens(harmful.tokens[scale - 1].cpu().numpy()[positions])
            benign_codes = pack_tokens(benign.tokens[scale - 1].cpu().numpy()[positions])
            accumulators[scale].add(harmful_codes, benign_codes)
        return int(is_accepted.sum())

    batch_size = model.compute_batch_size(last_scale=settings.last_scale)
    accepted_count = sum(map_batches(collect_batch, samples, batch_size, "Collecting"))
    if not accepted_count:
        raise SacoError(f"None of the {len(samples)} images showed {concept!r} to the detector, so there is no book.")

    code_pairs = {scale: accumulator.deduplicate() for scale, accumulator in accumulators.items()}
    entry = ConceptEntry(
        concept,
        model.bit_count,
        harmful={scale: pairs[0] for scale, pairs in code_pairs.items()},
        benign={scale: pairs[1] for scale, pairs in code_pairs.items()} if is_paired else {},
        editing=editing or EditingSettings(settings.scales, replacement="benign" if is_paired else "neighbour"),
        sensitive=sensitive,
        record=BuildRecord(CollectionRecord(**asdict(settings)), len(samples), accepted_count),
    )
    return Book((entry,), model.identity)
