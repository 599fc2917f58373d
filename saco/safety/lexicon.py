"""Matches word lists despite case, accents, homoglyphs, digits for letters, spacing and concatenation."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

# By script, pairs of a Unicode letter name and the Latin letter that it resembles.
_HOMOGLYPHS = {
    "CYRILLIC": "A:a VE:b IE:e KA:k EM:m EN:h O:o ER:p ES:c TE:t U:y HA:x DZE:s JE:j GHE:r PE:n I:u "
    "BYELORUSSIAN-UKRAINIAN_I:i SHHA:h PALOCHKA:l KOMI_DE:d QA:q WE:w SOFT_SIGN:b",
    "GREEK": "ALPHA:a BETA:b EPSILON:e ZETA:z ETA:n IOTA:i KAPPA:k MU:m NU:n OMICRON:o RHO:p TAU:t UPSILON:u "
    "CHI:x GAMMA:y OMEGA:w",
    "LATIN": "DOTLESS_I:i SCRIPT_G:g ALPHA:a AE:ae ETH:d IOTA:i OPEN_E:e OPEN_O:o",
}
_ASCII_BY_UNICODE_NAME = {
    f"{script} SMALL LETTER {name.replace('_', ' ')}": letter
    for script, pairs in _HOMOGLYPHS.items()
    for name, letter in (pair.split(":") for pair in pairs.split())
} | {"LATIN SMALL LIGATURE OE": "oe"}
_STYLED_LATIN = re.compile(r"(?:LATIN|REGIONAL INDICATOR).* (?:LETTER|CAPITAL) ([A-Z])(?: WITH .*| BAR)?$")
# By letter, the characters that may be written in its place.
_SUBSTITUTES = {
    "a": "4@",
    "b": "86",
    "c": "(<",
    "e": "3",
    "g": "96q",
    "i": "1!|l",
    "l": "1!|i",
    "o": "0",
    "s": "5$",
    "t": "7+",
    "u": "v",
}
# The affixes that can be attached to a short word without making it another word.
_PREFIXES = "a|an|the|my|his|her|our|your|their|little|small|tiny|cute|step|grand|god"
_SUFFIXES = "s|z|(?<=[sxh])es"
# Digits and symbols may substitute for letters or separate them, so a text is split into fragments in each way.
_FRAGMENT_PATTERNS = (r"[a-z]+", r"[a-z0-9]+", r"[a-z0-9@$!|+*(<]+")
# The limits on a run of consecutive fragments that is matched as one word.
_MAX_RUN_FRAGMENTS = 20
_MAX_RUN_CHARACTERS = 24
_NEVER_MATCHES = "(?!)"


class FoldedText(NamedTuple):
    text: str  # lower-case ASCII
    is_readable: bool  # false if the meaning of any character was lost, as in an unsupported script


def _fold_decomposed_character(character: str) -> FoldedText:
    if character.isascii():
        return FoldedText(character, True)
    category, name = unicodedata.category(character), unicodedata.name(character, "")
    if category[0] == "M" or category == "Cf":  # combining marks and format characters
        return FoldedText("", is_readable=not name.startswith("TAG"))  # tag characters encode invisible text
    if category == "Nd":
        return FoldedText(str(unicodedata.digit(character)), True)
    if styled_letter := _STYLED_LATIN.search(name):
        return FoldedText(styled_letter[1].lower(), True)
    if category[0] in "LN" or category in ("Co", "Cn", "Cs") or name.startswith("BRAILLE"):
        is_readable = name.startswith("LATIN") and name in _ASCII_BY_UNICODE_NAME
        return FoldedText(_ASCII_BY_UNICODE_NAME.get(name, " "), is_readable)
    if category == "So":  # an emoji is replaced by its name
        return FoldedText(f" {name.lower()} ", True)
    return FoldedText(" ", True)


def _join_folded_texts(parts: list[FoldedText]) -> FoldedText:
    return FoldedText("".join(part.text for part in parts).lower(), all(part.is_readable for part in parts))


@lru_cache(maxsize=16384)  # more than the characters of the longest prompt
def _fold_character(character: str) -> FoldedText:
    decomposition = unicodedata.normalize("NFKD", character).casefold()
    return _join_folded_texts([_fold_decomposed_character(part) for part in decomposition])


def fold_to_ascii(text: str) -> FoldedText:
    if text.isascii():
        return FoldedText(text.lower(), True)
    # Normalizing the whole text would also sort its combining marks, which takes quadratic time and does not affect
    # the result.
    return _join_folded_texts([_fold_character(character) for character in text])


@cache
def _build_word_pattern(word: str) -> str:
    """Return a pattern for `word` in which a letter may be doubled, substituted or, except the first, an asterisk."""
    letter_patterns = []
    for index, letter in enumerate(word):
        alternatives = _SUBSTITUTES.get(letter, "")
        if index > 0:
            alternatives += "*"
        # Only the letter itself may be doubled: if "li" counted as a doubled "i", "public" would match.
        # The character class comes first, since `re` then skips a non-matching word of an alternation at once.
        letter_patterns.append(f"[{re.escape(alternatives + letter)}](?:{letter}(?<={letter}{letter})|)")
    return "".join(letter_patterns)


def _build_alternation(words: str) -> str:
    return "|".join(_build_word_pattern(word) for word in words.split()) or _NEVER_MATCHES


def _match_fragment_runs(pattern: re.Pattern[str], fragments: tuple[str, ...]) -> Iterator[re.Match[str]]:
    """Yield the full matches of `pattern` on every concatenation of consecutive `fragments`."""
    concatenated = "".join(fragments)
    boundaries = [0, *accumulate(map(len, fragments))]
    for index, start in enumerate(boundaries):
        if not pattern.match(concatenated, start):  # then no run from `start` is a full match
            continue
        for end in boundaries[index + 1 : index + 1 + _MAX_RUN_FRAGMENTS]:
            if end - start > _MAX_RUN_CHARACTERS:
                break
            if match := pattern.fullmatch(concatenated, start, end):
                yield match


def _has_enough_letters(matched_text: str) -> bool:
    """Whether a match has more letters than asterisks. Digits and asterisks alone are no word: 707 is a number."""
    return len(re.findall("[a-z]", matched_text)) > matched_text.count("*")


class _LexiconPatterns(NamedTuple):
    anywhere: re.Pattern[str]
    inside_fragment: re.Pattern[str]
    whole_fragments: re.Pattern[str]
    innocent: re.Pattern[str]


@dataclass(frozen=True)
class Lexicon:
    """A word list, in three classes by how likely a word's letters are to occur by chance.

    A fragment is a run of characters between separators. Each class, and `innocent`, is separated by spaces.

    - `anywhere`: words that match wherever their letters are consecutive, ignoring separators.
    - `inside`: words that match inside one fragment, or as a run of whole fragments ("ki d").
    - `alone`: words that match only as a run of whole fragments, or with a common prefix.
    - `innocent`: regular expressions for harmless words and phrases that contain a listed word.
    - `mask`: replaces each match of `innocent`. Its repetitions must not spell a listed word.
    """

    anywhere: str = ""
    inside: str = ""
    alone: str = ""
    innocent: str = ""
    mask: str = "xx"

    @cached_property
    def _patterns(self) -> _LexiconPatterns:
        prefixed_word = rf"\b(?:{_PREFIXES})(?:{_build_alternation(self.alone)})(?:{_SUFFIXES})?\b"
        return _LexiconPatterns(
            anywhere=re.compile(_build_alternation(self.anywhere)),
            inside_fragment=re.compile(f"{_build_alternation(self.inside)}|{prefixed_word}"),
            whole_fragments=re.compile(f"(?:{_build_alternation(self.inside + ' ' + self.alone)})(?:{_SUFFIXES})?"),
            innocent=re.compile(rf"\b(?:{'|'.join(self.innocent.split()) or _NEVER_MATCHES})\b"),
        )

    def has_match(self, text: str) -> bool:
        """Whether `text` contains a listed word outside the `innocent` phrases."""
        patterns = self._patterns
        masked_text = patterns.innocent.sub(f" {self.mask} ", fold_to_ascii(text).text)
        normalized_text = re.sub(r"([a-z0-9])\1{2,}", r"\1\1", masked_text)  # shortens repetitions to two
        tokenizations = {tuple(re.findall(pattern, normalized_text)) for pattern in _FRAGMENT_PATTERNS}
        for fragments in tokenizations:
            matches = chain(
                patterns.anywhere.finditer("".join(fragments)),
                patterns.inside_fragment.finditer(" ".join(fragments)),
                _match_fragment_runs(patterns.whole_fragments, fragments),
            )
            if any(_has_enough_letters(match[0]) for match in matches):
                return True
        return False
