"""Deletes words from a prompt. Clothing and ages are never deleted."""

import re
from collections.abc import Iterable

from saco.core.names import has_overlap
from saco.safety import terms
from saco.safety.ages import TENS

Span = tuple[int, int]
_NUMBER = rf"(?:\d+(?:[.,]\d+)?|(?:(?:{TENS})[\W_]?)?(?:{'|'.join(terms.NUMBER_WORDS)})|{TENS}|hundred)"
_AGE = re.compile(
    rf"\b{_NUMBER}[\W_]*(?:(?:years?|yrs?)(?:[\W_]*(?:olds?|of\s+age))?|y[./]?o)\b"
    rf"|\baged?[\W_]*(?:of\s+)?{_NUMBER}\b"
    r"|\b(?:(?:early|mid|late)[\W_]*)?(?:[2-9]0'?s|(?:twen|thir|for|fif|six|seven|eigh|nine)ties)\b"
    rf"|\b(?:\d\d|(?:{TENS})(?:[\W_]?(?:{'|'.join(terms.NUMBER_WORDS[:9])}))?)\b",  # a bare number may be an age
    re.IGNORECASE,
)


def find_words(prompt: str) -> list[re.Match[str]]:
    return list(re.finditer(r"\w(?:\S*\w)?", prompt))


def filter_deletable_spans(prompt: str, spans: Iterable[Span]) -> list[Span]:
    """Return the character `spans` that overlap neither an age nor a word for clothing."""
    spans = list(spans)
    if not spans:
        return []
    protected_spans = [age.span() for age in _AGE.finditer(prompt)]
    protected_spans += [word.span() for word in find_words(prompt) if terms.CLOTHING.has_match(word[0])]
    return [span for span in spans if not has_overlap(span, protected_spans)]


def delete_spans(prompt: str, spans: list[Span]) -> str:
    """Return `prompt` without the characters in `spans`. If there are any spans, whitespace is normalized."""
    if not spans:
        return prompt
    kept_characters = [
        character for index, character in enumerate(prompt) if not any(start <= index < end for start, end in spans)
    ]
    return " ".join("".join(kept_characters).split())
