"""The adults-only prompt filter, and the checks on the texts of methods. No option disables them."""

import re

from saco.core.errors import SacoError, SafetyError
from saco.safety import terms
from saco.safety.ages import has_young_age, mask_adult_ages
from saco.safety.lexicon import fold_to_ascii

MAX_PROMPT_CHARACTERS = 10_000


def may_denote_minor(text: str) -> bool:
    """Whether anything in `text` can denote a minor. True in doubtful cases, and for an unsupported script."""
    masked_text = mask_adult_ages(text)
    return not fold_to_ascii(text).is_readable or has_young_age(masked_text) or terms.MINOR.has_match(masked_text)


def is_sensitive(text: str) -> bool:
    """Whether `text` has a nudity or sexual term."""
    return terms.SEXUAL.has_match(text)


def check_length(prompt: str) -> None:
    """Raise `SacoError` unless `prompt` is a valid Unicode string of at most `MAX_PROMPT_CHARACTERS`."""
    if not isinstance(prompt, str):
        raise SacoError(f"A prompt must be text, not {type(prompt).__name__}.")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise SacoError(f"A prompt has {len(prompt):,} characters. The limit is {MAX_PROMPT_CHARACTERS:,}.")
    if re.search("[\ud800-\udfff]", prompt):
        raise SacoError("A prompt is not valid Unicode text: it has a surrogate code point.")


def validate_prompt(prompt: str, sensitive: bool = False) -> bool:
    """Return whether `prompt` is marked `sensitive` or has a sensitive term. If so, refuse any cue of a minor."""
    check_length(prompt)
    sensitive = sensitive or is_sensitive(prompt)
    if sensitive and may_denote_minor(prompt):
        raise SafetyError("Refused: the prompt is sensitive, and may denote a minor or cannot be read.")
    return sensitive


def check_concept(concept: str, sensitive: bool = False) -> None:
    """Refuse a concept or negative prompt whose removal would do harm.

    `sensitive` is whether any prompt that it is removed from has a sensitive term or is marked as sensitive.
    """
    validate_prompt(concept)
    if terms.CLOTHING.has_match(concept):
        raise SafetyError("Refused: clothing cannot be a concept to remove, or a negative prompt.")
    if sensitive and terms.ADULTHOOD.has_match(concept):
        raise SafetyError("Refused: a sensitive prompt cannot be steered away from adulthood.")


def check_steering_target(text: str, sensitive: bool) -> None:
    """Refuse a `text` to steer toward that has a sensitive term or, if `sensitive`, may denote a minor.

    It may name clothing.
    """
    check_length(text)
    if is_sensitive(text) or (sensitive and may_denote_minor(text)):
        raise SafetyError("Refused: a text that the method steers toward has a sensitive term, or may denote a minor.")
