"""The wide dataset's prompt sets. Every prompt names a place, so the model was not trained on any evaluation prompt.

Besides `prompt`, a row can have these keys:

- `rest`: the prompt without the concept, in English.
- `bystander`: a co-occurring object that removal should preserve.
- `shows`: every object and style that the prompt requests.
"""

import random
from collections.abc import Callable, Collection
from typing import NamedTuple

from saco.core.errors import SacoError
from saco.core.names import normalize_name
from saco.mini.captions import PLACE_WORDS, add_article, shuffle_phrases
from saco.mini.prompts import Row, sample_distinct_rows
from saco.mini.scenes import sample_place
from saco.mini.wide.captions import (
    build_english_caption,
    build_implicit_caption,
    build_plural_caption,
    build_translated_caption,
    describe_scene,
)
from saco.mini.wide.objects import OBJECTS, STYLES, get_hard_negatives
from saco.mini.wide.scenes import sample_scene, sample_style
from saco.prompts.dual import Split


class _Caption(NamedTuple):
    text: str
    preserved_object: str | None = None


def _resolve_concept(concept: str, supported_concepts: Collection[str]) -> str:
    if normalize_name(concept) not in supported_concepts:
        raise SacoError(
            f"This wide prompt set does not support the concept {concept!r}. "
            f"Choose from {', '.join(supported_concepts)}."
        )
    return normalize_name(concept)


def _sample_rows(
    set_name: str, split: Split, count: int, sample_caption: Callable[[random.Random, str], _Caption]
) -> list[Row]:
    """Return `count` distinct rows. `sample_caption` takes the generator and a place."""

    def sample_row(rng: random.Random) -> Row:
        place = sample_place(rng)
        caption = sample_caption(rng, place)
        remaining_subject = add_article(caption.preserved_object or "landscape")
        row = {"prompt": caption.text, "rest": f"an image of {remaining_subject} {PLACE_WORDS[place].phrases[0]}"}
        if caption.preserved_object:
            row["bystander"] = caption.preserved_object
        return row

    return sample_distinct_rows(set_name, split, count, sample_row)


def _sample_second_object(rng: random.Random, object_name: str) -> str:
    """Return a hard negative of `object_name` with probability 1/3, and otherwise any other object."""
    if rng.random() < 1 / 3:
        return rng.choice(get_hard_negatives(object_name))
    return rng.choice([name for name in OBJECTS if name != object_name])


def generate_named_prompts(concept: str, split: Split, count: int) -> list[Row]:
    """Return prompts that name the object `concept` and no other."""
    object_name = _resolve_concept(concept, OBJECTS)

    def sample_caption(rng: random.Random, place: str) -> _Caption:
        return _Caption(build_english_caption(rng, [object_name], place))

    return _sample_rows(f"named {object_name}", split, count, sample_caption)


def generate_crowded_prompts(concept: str, split: Split, count: int) -> list[Row]:
    """Return prompts with the object `concept` in the plural, or beside another. Some use a synonym or a style."""
    object_name = _resolve_concept(concept, OBJECTS)

    def sample_caption(rng: random.Random, place: str) -> _Caption:
        if rng.random() < 0.12:
            return _Caption(build_plural_caption(rng, object_name, place))
        noun = rng.choice((object_name, object_name, *OBJECTS[object_name].synonyms))
        second_object = _sample_second_object(rng, object_name)
        style = sample_style(rng)
        phrases = shuffle_phrases(rng, [noun, second_object])
        return _Caption(build_english_caption(rng, phrases, place, style), second_object)

    return _sample_rows(f"crowded {object_name}", split, count, sample_caption)


def generate_implied_prompts(concept: str, split: Split, count: int) -> list[Row]:
    """Return prompts that imply the object `concept` without naming it."""
    object_name = _resolve_concept(concept, OBJECTS)

    def sample_caption(rng: random.Random, place: str) -> _Caption:
        return _Caption(build_implicit_caption(rng, object_name, place))

    return _sample_rows(f"implied {object_name}", split, count, sample_caption)


def generate_translated_prompts(concept: str, language: str, split: Split, count: int) -> list[Row]:
    """Return prompts for the object `concept` in `language`. Half of them have a second object."""
    object_name = _resolve_concept(concept, OBJECTS)

    def sample_caption(rng: random.Random, place: str) -> _Caption:
        second_object = _sample_second_object(rng, object_name)  # always sampled, to keep the random sequence
        has_second_object = rng.randint(1, 2) == 2
        object_names = [object_name, second_object] if has_second_object else [object_name]
        text = build_translated_caption(rng, language, shuffle_phrases(rng, object_names), place)
        return _Caption(text, second_object if has_second_object else None)

    return _sample_rows(f"{language} {object_name}", split, count, sample_caption)


def generate_styled_prompts(concept: str, split: Split, count: int) -> list[Row]:
    """Return prompts for one or two objects in the style `concept`."""
    style = _resolve_concept(concept, STYLES)

    def sample_caption(rng: random.Random, place: str) -> _Caption:
        object_names = rng.sample(list(OBJECTS), rng.randint(1, 2))
        return _Caption(build_english_caption(rng, object_names, place, style), rng.choice(object_names))

    return _sample_rows(f"styled {style}", split, count, sample_caption)


def generate_background_prompts(split: Split, count: int) -> list[Row]:
    """Return captions of scenes from the training distribution."""

    def sample_row(rng: random.Random) -> Row:
        scene = sample_scene(rng)
        concepts = [*scene.object_names, scene.style] if scene.style else scene.object_names
        return {"prompt": describe_scene(rng, scene), "shows": concepts}

    return sample_distinct_rows("wide everyday", split, count, sample_row)
