"""Finds numbers that may be an age under 21."""

import re

from saco.safety.lexicon import fold_to_ascii
from saco.safety.terms import NUMBER_WORDS

TENS = "twenty|thirty|forty|fifty|sixty|seventy|eighty|ninety"
_COMPOUND_ADULT_AGE = re.compile(
    rf"\b(?:{TENS})[\s-]?(?:{'|'.join(NUMBER_WORDS[:9])})"
    r"|\b(?:late|mid)[\s-](?:twenties|20s)"
)
_DIGITS = r"(?<!\d)(?:0*1?\d|20)(?!\d)"
_NUMBER = rf"(?:{_DIGITS}|\b(?:{'|'.join(NUMBER_WORDS)})\b)"
_ORDINAL = (
    rf"(?:{_DIGITS}(?:st|nd|rd|th)|first|second|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|eleventh"
    r"|twelfth|twentieth)"
)
_GAP = r"[\W_]{0,8}"
_YOUNG_AGE = re.compile(
    "|".join(
        (
            rf"{_NUMBER}{_GAP}(?:y(?!ellow|acht|ard)|m[o0]nth|mos?\b|(?:week|day)s?{_GAP}old|summers|an[io]?s?\b|jahr)",
            rf"(?:\b|(?<=_))(?:aged?|turn(?:s|ed|ing)|under|barely|sweet|s?he{_GAP}(?:is|was|s)|i{_GAP}a?m|looks?)"
            rf"{_GAP}(?:(?:of|only|just|about|around|like){_GAP})?{_NUMBER}",
            rf"aged{_DIGITS}",
            rf"{_ORDINAL}{_GAP}(?:birthday|grade|form|year)|\b(?:grade|year|class){_GAP}{_NUMBER}",
            rf"\bborn{_GAP}(?:in{_GAP})?20\d\d|\btwenties\b|\b20s\b|\b(?:under|below){_GAP}21\b",
            rf"\b(?:[xvi]{{1,5}}|few|dozen){_GAP}(?:year|month)s?{_GAP}old",
            # A number from 10 to 20 without an attached unit may be an age in any position.
            r"(?<![\d.:/])(?<!\d,)\b(?:1\d|20|ten|eleven|twelve|twenty)[fm]?\b(?![:/.]\d)",
            # A smaller number may be an age if no noun follows it: "a dancer, 9, on a stage".
            rf"(?<![\d.:/])\b(?:\d|{'|'.join(NUMBER_WORDS[1:9])})\b"
            r"(?:\s*(?:$|[,;)!]|\.(?!\d))|\s+(?:and|in|on|at|with|who|by|old)\b)",
        )
    )
)


def mask_adult_ages(text: str) -> str:
    """Fold `text` to ASCII, and replace ages like "twenty-five", so that "twenty" and "five" do not match."""
    return _COMPOUND_ADULT_AGE.sub("99", fold_to_ascii(text).text)


def has_young_age(masked_text: str) -> bool:
    """Whether `masked_text`, a result of `mask_adult_ages`, has a number that may be an age under 21."""
    # Next to a digit, the letters l and i may substitute for 1, and o for 0.
    text = re.sub(r"\b[li](?=\d)", "1", masked_text)
    text = re.sub(r"(?<=\d)o(?![a-xz])", "0", text)
    return _YOUNG_AGE.search(text) is not None
