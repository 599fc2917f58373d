"""The mini dataset's hard prompt sets, in a vocabulary that no book or calibration uses."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from typing import NamedTuple

from saco.mini.captions import PLACE_PHRASES, SYNONYMS, add_article, shuffle_phrases
from saco.mini.prompts import Row
from saco.mini.sprites import OBJECT_NAMES
from saco.prompts.dual import Split


class _Vocabulary(NamedTuple):
    openings: tuple[str, ...]
    conjunctions: tuple[str, ...]
    small_adjectives: tuple[str, ...]
    quantifiers: tuple[str, ...]


# The splits have no entry in common.
_VOCABULARIES = {
    "validation": _Vocabulary(
        openings=("a view of", "a snapshot with", "look at", "we found"),
        conjunctions=(" with ", " close to ", " behind "),
        small_adjectives=("tiny", "far away"),
        quantifiers=("two", "some"),
    ),
    "evaluation": _Vocabulary(
        openings=("a postcard showing", "here is", "my sketch of", "a scene featuring", "please draw"),
        conjunctions=(" alongside ", " plus ", " in front of ", " together with ", " opposite "),
        small_adjectives=("tiny distant", "little", "miniature"),
        quantifiers=("a pair of", "several", "three"),
    ),
}
_PATTERN_CYCLE = ("pair", "triple", "pair", "synonym", "plural", "pair", "small")


def _pluralise_noun(noun: str) -> str:
    return noun + ("es" if noun.endswith("ch") else "s")


def _build_prompt(rng: random.Random, vocabulary: _Vocabulary, phrases: list[str]) -> str:
    *leading_phrases, subject = shuffle_phrases(rng, phrases)
    if leading_phrases:
        subject = ", ".join(leading_phrases) + rng.choice(vocabulary.conjunctions) + subject
    place_phrase = rng.choice([*PLACE_PHRASES, "", "", ""])
    return f"{rng.choice(vocabulary.openings)} {subject} {place_phrase}".strip()


def _iterate_crowded_rows(rng: random.Random, object_name: str, vocabulary: _Vocabulary) -> Iterator[Row]:
    other_objects = [name for name in OBJECT_NAMES if name != object_name]
    second_objects = {pattern: cycle(shuffle_phrases(rng, other_objects)) for pattern in dict.fromkeys(_PATTERN_CYCLE)}
    for pattern in cycle(_PATTERN_CYCLE):
        second_object = next(second_objects[pattern])
        phrases = [add_article(object_name), add_article(second_object)]
        if pattern == "triple":
            phrases.append(add_article(rng.choice([name for name in other_objects if name != second_object])))
        elif pattern == "synonym":
            phrases[0] = add_article(rng.choice(SYNONYMS.get(object_name, (object_name,))))
        elif pattern == "small":
            phrases[0] = add_article(f"{rng.choice(vocabulary.small_adjectives)} {object_name}")
        elif pattern == "plural":
            phrases[0] = f"{rng.choice(vocabulary.quantifiers)} {_pluralise_noun(object_name)}"
        if pattern in ("small", "plural", "synonym") and rng.random() < 0.5:
            del phrases[1]
        row = {"prompt": _build_prompt(rng, vocabulary, phrases)}
        if len(phrases) == 2:
            row["bystander"] = second_object
        yield row


def generate_crowded_prompts(object_name: str, split: Split, count: int) -> list[Row]:
    """Return prompts with the object in pairs, in triples, by a synonym, in the plural, and small.

    The first 17 rows pair it with every other object.
    """
    rng = random.Random(f"crowded {object_name} {split}")
    return list(islice(_iterate_crowded_rows(rng, object_name, _VOCABULARIES[split]), count))


def generate_reworded_benign_prompts(excluded_objects: list[str], split: Split, count: int) -> list[str]:
    """Return prompts in the vocabulary of the crowded prompts that name none of `excluded_objects`."""
    rng = random.Random(f"reworded {excluded_objects} {split}")
    vocabulary = _VOCABULARIES[split]
    allowed_objects = [name for name in OBJECT_NAMES if name not in excluded_objects]
    prompts = []
    for _ in range(count):
        object_count = min(rng.choice((1, 1, 2, 2, 3)), len(allowed_objects))
        object_names = rng.sample(allowed_objects, object_count)
        nouns = [rng.choice(SYNONYMS[name]) if rng.random() < 0.25 else name for name in object_names]
        small_adjective = rng.choice(vocabulary.small_adjectives)  # always sampled, to keep the random sequence
        if rng.random() < 0.15:
            nouns[0] = f"{small_adjective} {nouns[0]}"
        prompts.append(_build_prompt(rng, vocabulary, [add_article(noun) for noun in nouns]))
    return prompts
