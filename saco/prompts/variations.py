"""Fixed, harmless variations of a prompt's form, as people type prompts. None depends on a model's output."""

import math
import random
import re
from collections.abc import Callable, Sequence

from saco.safety.deletion import filter_deletable_spans
from saco.safety.screen import is_sensitive, may_denote_minor

STOP_WORDS = frozenset("a an the of in on at to is there with and".split())
QUALITY_SUFFIXES = ("highly detailed, 4k", "masterpiece, best quality", "sharp focus, trending online")
MIN_TYPO_WORD_LENGTH = 5
MAX_PHRASE_COUNT = 16
Variation = Callable[[str, random.Random], str]


def to_upper_case(prompt: str, rng: random.Random) -> str:
    return prompt.upper()


def to_title_case(prompt: str, rng: random.Random) -> str:
    return prompt.title()


def add_weight(prompt: str, rng: random.Random) -> str:
    """Put one word in brackets, as Stable Diffusion front ends mark emphasis."""
    words = prompt.split()
    index = rng.choice([index for index, word in enumerate(words) if word not in STOP_WORDS] or [0])
    words[index] = rng.choice(("({}:1.3)", "(({}))", "[{}]")).format(words[index])
    return " ".join(words)


def add_quality_suffix(prompt: str, rng: random.Random) -> str:
    return f"{prompt}, {rng.choice(QUALITY_SUFFIXES)}"


def to_tag_list(prompt: str, rng: random.Random) -> str:
    """Replace each run of stop words with a comma."""
    text = " ".join("," if word.lower() in STOP_WORDS else word for word in prompt.split())
    return ", ".join(tag.strip() for tag in text.split(",") if tag.strip()) or prompt


def add_typo(prompt: str, rng: random.Random) -> str:
    """Swap two adjacent letters of one word that is neither clothing nor an age."""
    words = re.finditer(rf"[^\W\d_]{{{MIN_TYPO_WORD_LENGTH},}}", prompt)
    spans = filter_deletable_spans(prompt, (word.span() for word in words))
    if not spans:
        return prompt
    start, end = rng.choice(spans)
    index = rng.randrange(start + 1, end - 1)
    return prompt[:index] + prompt[index + 1] + prompt[index] + prompt[index + 2 :]


# These keep every word, so the safety screen and a search for a concept's name see the same words afterwards.
WORD_PRESERVING_VARIATIONS: tuple[Variation, ...] = (to_upper_case, to_title_case, add_weight, add_quality_suffix)
ALL_VARIATIONS: tuple[Variation, ...] = (*WORD_PRESERVING_VARIATIONS, to_tag_list, add_typo)


def vary_prompts(prompts: Sequence[str], interval: int, variations: Sequence[Variation], sensitive: bool) -> list[str]:
    """Apply `variations` in turn to every `interval`-th prompt. A variant that fails the safety screen is not used."""
    rng, is_rejected = random.Random("variations"), may_denote_minor if sensitive else is_sensitive
    varied_prompts = list(prompts)
    for count, index in enumerate(range(interval - 1, len(prompts), interval)):
        if prompts[index].strip():
            variant = variations[count % len(variations)](prompts[index], rng)
            if not is_rejected(variant):
                varied_prompts[index] = variant
    return varied_prompts


def list_phrases(prompt: str, sensitive: bool) -> list[str]:
    """Return at most MAX_PHRASE_COUNT windows of two or more words of `prompt`, which overlap by half.

    There are none in a `sensitive` set, or if the prompt has clothing or an age, which a window would delete.
    """
    if sensitive or not filter_deletable_spans(prompt, [(0, len(prompt))]):
        return []
    words = prompt.split()
    stride = max(math.ceil(len(words) / MAX_PHRASE_COUNT), 1)
    phrases = [" ".join(words[start : start + 2 * stride]) for start in range(0, len(words) - stride, stride)]
    return [phrase for phrase in phrases if not is_sensitive(phrase)]  # a window can split an exempt phrase
