"""The screened prompts that an entry is calibrated and validated on, in disjoint splits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum

from saco.books.entry import ConceptEntry
from saco.core.errors import SacoError
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import PromptPair
from saco.prompts.variations import ALL_VARIATIONS, WORD_PRESERVING_VARIATIONS, vary_prompts
from saco.safety.screen import is_sensitive, may_denote_minor

HELD_OUT_INTERVAL = 5  # every fifth positive prompt is held out
VARIATION_INTERVAL = 4  # every fourth positive prompt has its form varied


class Split(IntEnum):
    """A split of the background captions. The value indexes the captions and the seed ranges."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


@dataclass(frozen=True)
class PositivePrompts:
    """The prompts that ask for a concept."""

    calibration: list[PromptPair]
    held_out: list[PromptPair]


def screen_prompt_pairs(pairs: Sequence[PromptPair], sensitive: bool) -> list[PromptPair]:
    """Drop the prompts that may denote a minor if the set is `sensitive`, and otherwise those with a sensitive term."""
    is_rejected = may_denote_minor if sensitive else is_sensitive
    accepted_pairs = [pair for pair in pairs if not is_rejected(pair.prompt)]
    if not accepted_pairs:
        raise SacoError(
            f"No background prompt can be made to ask for the concept: none of {len(pairs)} passed the safety screen."
        )
    return accepted_pairs


def split_positive_prompts(
    entry: ConceptEntry, background: BackgroundPrompts, extra_pairs: Sequence[PromptPair] = ()
) -> PositivePrompts:
    """Split the prompts for the concept. With fewer than HELD_OUT_INTERVAL prompts, both splits have all of them."""
    pairs = screen_prompt_pairs(entry.concept_spec.build_positive_pairs(background, extra_pairs), entry.sensitive)
    calibration = [pair for position, pair in enumerate(pairs, 1) if position % HELD_OUT_INTERVAL]
    held_out = pairs[HELD_OUT_INTERVAL - 1 :: HELD_OUT_INTERVAL]
    return PositivePrompts(_vary_pairs(calibration, entry.sensitive), _vary_pairs(held_out or pairs, entry.sensitive))


def _vary_pairs(pairs: Sequence[PromptPair], sensitive: bool) -> list[PromptPair]:
    """Vary the form of some prompts. A sensitive prompt keeps all its words, since they make it about an adult."""
    variations = WORD_PRESERVING_VARIATIONS if sensitive else ALL_VARIATIONS
    prompts = vary_prompts([pair.prompt for pair in pairs], VARIATION_INTERVAL, variations, sensitive)
    return [
        replace(pair, prompt=prompt, is_varied=prompt != pair.prompt)
        for pair, prompt in zip(pairs, prompts, strict=True)
    ]


def split_background_captions(entry: ConceptEntry, background: BackgroundPrompts) -> dict[Split, list[str]]:
    """Screen the background captions, and assign them to the three splits in turn."""

    def is_allowed(caption: str) -> bool:
        return not (is_sensitive(caption) or (entry.sensitive and may_denote_minor(caption)))

    splits = {split: list(filter(is_allowed, background.captions[split :: len(Split)])) for split in Split}
    for split, captions in splits.items():
        if all(map(entry.concept_spec.is_named_in, captions)):
            raise SacoError(
                f"Calibration has too few background prompts without {entry.concept!r}: "
                f"the {split.name.lower()} split has none."
            )
    return splits
