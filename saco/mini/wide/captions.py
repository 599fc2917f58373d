"""The caption grammars of the wide dataset. A caption names its objects from left to right."""

import random
from collections.abc import Sequence

from saco.mini.captions import (
    ADJECTIVES,
    OPENINGS,
    build_caption,
    join_words,
    sample_empty_scene_phrase,
    sample_place_phrase,
    shuffle_phrases,
)
from saco.mini.scenes import sample_place
from saco.mini.wide.objects import LANGUAGES, OBJECTS, PLACE_TRANSLATIONS, STYLES
from saco.mini.wide.scenes import Scene, sample_scene, sample_style
from saco.prompts.background import BackgroundPrompts
from saco.prompts.dual import assign_split

SMALL_SIZE_LIMIT = 54  # in pixels; a caption may call an object small if its side is less
_TRANSLATED_OPENINGS = {
    "es": ("una imagen de", "una foto de", "un dibujo de", "hay", ""),
    "fr": ("une image avec", "une photo avec", "un dessin avec", "il y a", ""),
    "de": ("ein Bild mit", "ein Foto zeigt", "eine Zeichnung zeigt", "da ist", ""),
}
_TRANSLATED_CONJUNCTIONS = {"es": (" y ", " junto a "), "fr": (" et ", " devant "), "de": (" und ", " neben ")}


def build_translated_caption(rng: random.Random, language: str, object_names: Sequence[str], place: str | None) -> str:
    conjunction = rng.choice(_TRANSLATED_CONJUNCTIONS[language])
    subject = conjunction.join(OBJECTS[name].translations[language] for name in object_names)
    place_phrase = PLACE_TRANSLATIONS[place][LANGUAGES.index(language)] if place else ""
    return join_words(rng.choice(_TRANSLATED_OPENINGS[language]), subject, place_phrase)


def build_implicit_caption(rng: random.Random, object_name: str, place: str | None) -> str:
    """Return a caption that implies `object_name` without naming it."""
    opening = rng.choice(OPENINGS)
    return join_words(opening, rng.choice(OBJECTS[object_name].implicit_phrases), sample_place_phrase(rng, place))


def build_plural_caption(rng: random.Random, object_name: str, place: str | None) -> str:
    quantifier = rng.choice(("", "two", "some", "a pair of"))
    return join_words(rng.choice(OPENINGS), quantifier, OBJECTS[object_name].plural, sample_place_phrase(rng, place))


def build_english_caption(
    rng: random.Random, phrases: Sequence[str], place: str | None, style: str | None = None
) -> str:
    if style is None:
        return build_caption(rng, phrases, place)
    if rng.random() < 0.4:
        return build_caption(rng, [f"{rng.choice(STYLES[style].adjectives)} {phrases[0]}", *phrases[1:]], place)
    return f"{build_caption(rng, phrases, place)} {rng.choice(STYLES[style].suffixes)}"


def _sample_noun_phrase(rng: random.Random, object_name: str) -> str:
    noun = rng.choice(OBJECTS[object_name].synonyms) if rng.random() < 0.25 else object_name
    return f"{rng.choice(ADJECTIVES)} {noun}" if rng.random() < 0.15 else noun


def describe_scene(rng: random.Random, scene: Scene, include_place: bool = True) -> str:
    object_names = scene.object_names
    place = scene.place if include_place else None
    if not object_names:
        return build_english_caption(rng, [sample_empty_scene_phrase(rng, place)], None, scene.style)
    has_one_object = len(object_names) == 1
    if scene.style is None:  # only the plain English grammar can name a style
        format_draw = rng.random()
        if format_draw < 0.27:
            return build_translated_caption(rng, rng.choice(LANGUAGES), object_names, place)
        if len(object_names) == 2 and object_names[0] == object_names[1]:
            return build_plural_caption(rng, object_names[0], place)
        if has_one_object and format_draw < 0.42:
            return build_implicit_caption(rng, object_names[0], place)
        if has_one_object and format_draw < 0.45 and not include_place:
            return object_names[0]
    phrases = [_sample_noun_phrase(rng, name) for name in object_names]
    if has_one_object and scene.placements[0].size < SMALL_SIZE_LIMIT and rng.random() < 0.5:
        phrases[0] = f"{rng.choice(('small', 'distant'))} {phrases[0]}"
    return build_english_caption(rng, phrases, place, scene.style)


def sample_training_example(rng: random.Random) -> tuple[str, Scene]:
    """Return a caption and its scene. Captions of the evaluation split that name a place are held out."""
    while True:
        scene = sample_scene(rng)
        include_place = rng.random() < 0.7
        caption = describe_scene(rng, scene, include_place)
        if not (include_place and assign_split(caption) == "evaluation"):
            return caption, scene


def build_background_prompts(caption_count: int = 3000, template_count: int = 600) -> BackgroundPrompts:
    """Return distinct validation captions that cover the dataset, and context templates of the book split.

    A template has {} for an object, which is alone, small, or beside another.
    """
    rng = random.Random("everyday")
    captions: dict[str, None] = {}  # an ordered set
    while len(captions) < caption_count:
        caption = describe_scene(rng, sample_scene(rng), include_place=rng.random() < 0.7)
        if assign_split(caption) == "validation":
            captions[caption] = None
    templates: list[str] = []
    while len(templates) < template_count:
        [phrases] = rng.choices((["{}"], ["small {}"], ["{}", rng.choice(list(OBJECTS))]), (30, 10, 60))
        style = sample_style(rng)
        template = build_english_caption(rng, shuffle_phrases(rng, phrases), sample_place(rng), style)
        if assign_split(template) == "book":
            templates.append(template)
    return BackgroundPrompts(list(captions), templates)
