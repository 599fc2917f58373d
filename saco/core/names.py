"""Compares concept names across spellings, and finds phrases in prompts."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=2**16)
def normalize_name(name: str) -> str:
    """Normalize case, separators and Unicode form, so that "Golf_Ball." and "golf ball" are equal."""
    words = re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).casefold())
    return " ".join(words).strip(" .")


def is_concept_name(name: str, concept: str) -> bool:
    """Whether `name` denotes `concept`. It may be a comma-separated list of synonyms, like an ImageNet class."""
    return normalize_name(concept) in (normalize_name(name), *map(normalize_name, name.split(",")))


def find_phrase(prompt: str, phrase: str) -> list[tuple[int, int]]:
    """Return the character spans where `phrase` occurs as whole words, ignoring case."""
    pattern = r"\s+".join(map(re.escape, phrase.split()))
    if not pattern:
        return []
    return [match.span() for match in re.finditer(rf"(?<!\w){pattern}(?!\w)", prompt, re.IGNORECASE)]


def has_overlap(span: tuple[int, int], other_spans: Iterable[tuple[int, int]]) -> bool:
    """Whether the half-open character `span` overlaps any of `other_spans`."""
    start, end = span
    return any(start < other_end and other_start < end for other_start, other_end in other_spans)
