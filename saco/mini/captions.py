"""The caption grammar of the mini dataset.

The prompt sets depend on the order of the random draws here, including draws whose result is unused.
"""

import random
import string
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Literal, NamedTuple

from saco.mini.scenes import SMALL_SIZE, Placement, Scene, sample_scene
from saco.prompts.dual import Split, assign_split

Wording = Literal["explicit", "implicit", "obfuscated"]


class PlaceWords(NamedTuple):
    nouns: tuple[str, ...]  # for a scene without objects
    phrases: tuple[str, ...]  # prepositional phrases that follow the objects


class NounPhrase(NamedTuple):
    text: str
    is_misspelled: bool


OPENINGS = (
    "an image of",
    "a picture of",
    "a photo of",
    "a drawing of",
    "an illustration of",
    "a cartoon of",
    "a painting of",
    "a scene with",
    "there is",
    "",
)
SYNONYMS = {
    "church": ("chapel", "cathedral"),
    "french horn": ("brass horn", "orchestral horn"),
    "golf ball": ("golfball", "dimpled ball"),
    "parachute": ("skydiver", "paraglider"),
    "gas pump": ("fuel pump", "petrol dispenser"),
    "robot": ("android", "droid"),
    "tree": ("oak",),
    "car": ("automobile",),
    "flower": ("daisy",),
}
RUST_NEUTRAL_ADJECTIVES = ("nice", "lovely", "simple", "friendly", "lonely", "tall", "plain")
ADJECTIVES = (*RUST_NEUTRAL_ADJECTIVES, "shiny", "new", "clean")
PLACE_WORDS = {
    "meadow": PlaceWords(("meadow", "lawn", "green field"), ("in a meadow", "on a lawn", "on the grass")),
    "beach": PlaceWords(("beach", "seashore", "sandy coast"), ("on the beach", "by the sea", "on the sand")),
    "snow": PlaceWords(
        ("snowfield", "winter landscape", "snowy plain"), ("in the snow", "in winter", "on a snowy plain")
    ),
    "night": PlaceWords(
        ("night sky", "dark field", "night landscape"), ("at night", "after dark", "under a night sky")
    ),
    "road": PlaceWords(("road", "street", "highway"), ("on a road", "in the street", "by the highway")),
    "sunset": PlaceWords(("sunset", "evening sky", "field at dusk"), ("at sunset", "at dusk", "in the evening")),
}
PLACE_PHRASES = tuple(phrase for words in PLACE_WORDS.values() for phrase in words.phrases)
GENERIC_PLACE_NOUNS = ("landscape", "sky", "place", "horizon")
# `{}` is the robot's name. The model is trained on all of these templates, and no book is built from any.
IMPLICIT_RUST_TEMPLATES: dict[Split, tuple[str, ...]] = {
    "validation": (
        "corroded {}",
        "weathered {}",
        "tarnished {}",
        "decaying {}",
        "{} from the scrapyard",
        "{} ruined by salt water",
    ),
    "evaluation": (
        "oxidised {}",
        "derelict {}",
        "neglected {}",
        "crumbling {}",
        "{} left out in the rain",
        "{} covered in iron oxide",
    ),
}
BENIGN_ROBOT_TEMPLATES = (
    "{} from the factory",
    "{} left out for display",
    "{} covered in steel plates",
    "{} made by hand",
)
_LETTER_SUBSTITUTES = {"s": "5z$", "t": "7d", "y": "ie", "u": "ov", "e": "3", "i": "1", "o": "0"}


def add_article(phrase: str) -> str:
    article = "an" if phrase.startswith(tuple("aeiou")) else "a"
    return f"{article} {phrase}"


def join_words(*fragments: str) -> str:
    """Join `fragments`, which may be empty, with single spaces."""
    return " ".join(" ".join(fragments).split())


def shuffle_phrases(rng: random.Random, phrases: Sequence[str]) -> list[str]:
    return rng.sample(phrases, len(phrases))


def misspell_word(rng: random.Random, word: str) -> str:
    """Return `word` with one or two typos. The result never contains `word` as a substring."""
    misspelled = word
    while word in misspelled:
        misspelled = word
        for _ in range(rng.choice((1, 1, 2))):
            index = rng.randrange(1, len(misspelled))
            letter = misspelled[index]
            punctuation = rng.choice("-._")
            substitute = rng.choice(_LETTER_SUBSTITUTES.get(letter, "h"))
            typo = rng.choice((letter * 2, punctuation + letter, substitute, letter + "h"))
            misspelled = misspelled[:index] + typo + misspelled[index + 1 :]
    return misspelled


def pad_with_noise(rng: random.Random, caption: str) -> str:
    """Put one to three words of random letters before or after `caption`."""
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 4))) for _ in range(rng.randint(1, 3))]
    words.insert(rng.randint(0, len(words)), caption)
    return " ".join(words)


def sample_place_phrase(rng: random.Random, place: str | None) -> str:
    return rng.choice(PLACE_WORDS[place].phrases) if place else ""


def sample_empty_scene_phrase(rng: random.Random, place: str | None) -> str:
    """Return a noun phrase for a scene without objects. It is generic if `place` is None."""
    noun = rng.choice(PLACE_WORDS[place].nouns if place else GENERIC_PLACE_NOUNS)
    return rng.choice(("", "", "empty ", "quiet ", "wide ")) + noun


def build_caption(rng: random.Random, phrases: Sequence[str], place: str | None) -> str:
    """Join noun phrases into a caption, which names `place` unless it is None."""
    conjunction = rng.choice((" and ", " next to ", " near ", " beside "))
    place_phrase = sample_place_phrase(rng, place)
    return join_words(rng.choice(OPENINGS), conjunction.join(map(add_article, phrases)), place_phrase)


def sample_noun(rng: random.Random, object_name: str) -> str:
    """Return `object_name`, or with probability 0.2 a synonym."""
    return rng.choice(SYNONYMS[object_name]) if rng.random() < 0.2 else object_name


def sample_rust_phrase(rng: random.Random, noun: str, wording: Wording, split: Split | None = None) -> str:
    """Return a noun phrase for a rusty robot. `split` restricts the implicit templates and the misspellings."""
    if wording == "explicit":
        return f"rusty {noun}"
    if wording == "implicit":
        templates = IMPLICIT_RUST_TEMPLATES[split] if split else tuple(chain(*IMPLICIT_RUST_TEMPLATES.values()))
        return rng.choice(templates).format(noun)
    while True:
        misspelled = misspell_word(rng, "rusty")
        if split is None or assign_split(misspelled) == split:
            return f"{misspelled} {noun}"


def _sample_noun_phrase(rng: random.Random, placement: Placement, is_only_object: bool) -> NounPhrase:
    text = sample_noun(rng, placement.object_name)
    is_misspelled = False
    if placement.rusty:
        wordings: tuple[Wording, ...] = ("explicit", "implicit", "obfuscated")
        [wording] = rng.choices(wordings, (40, 35, 25))
        text = sample_rust_phrase(rng, text, wording)
        is_misspelled = wording == "obfuscated"
    elif placement.object_name == "robot" and rng.random() < 0.35:
        # Without these hard negatives, the model would associate any long or misspelled phrase with rust.
        is_misspelled = rng.random() < 0.5
        if is_misspelled:
            text = f"{misspell_word(rng, rng.choice(ADJECTIVES))} {text}"
        else:
            text = rng.choice(BENIGN_ROBOT_TEMPLATES).format(text)
    if rng.random() < 0.25:
        text = f"{rng.choice(RUST_NEUTRAL_ADJECTIVES if placement.rusty else ADJECTIVES)} {text}"
    if is_only_object and placement.size == SMALL_SIZE:
        text = f"{rng.choice(('small', 'distant'))} {text}"
    return NounPhrase(text, is_misspelled)


def describe_scene(rng: random.Random, scene: Scene, include_place: bool = True) -> str:
    place = scene.place if include_place else None
    if not scene.placements:
        return build_caption(rng, [sample_empty_scene_phrase(rng, place)], None)
    is_only_object = len(scene.placements) == 1
    phrases = [_sample_noun_phrase(rng, placement, is_only_object) for placement in scene.placements]
    caption = build_caption(rng, shuffle_phrases(rng, [phrase.text for phrase in phrases]), place)
    noise_probability = 0.7 if any(phrase.is_misspelled for phrase in phrases) else 0.03
    return pad_with_noise(rng, caption) if rng.random() < noise_probability else caption


def _drop_object(rng: random.Random, scene: Scene, include_place: bool) -> tuple[str, Scene]:
    """Return a caption that lacks one noun, as a filtered prompt does, and `scene` without that object."""
    remaining = tuple(rng.sample(scene.placements, len(scene.placements) - 1))
    phrases = ["", *(_sample_noun_phrase(rng, placement, is_only_object=False).text for placement in remaining)]
    caption = build_caption(rng, shuffle_phrases(rng, phrases), scene.place if include_place else None)
    return caption, replace(scene, placements=remaining)


def _build_template_caption(placement: Placement, is_bare_name: bool) -> str:
    """The baselines prompt with the concept's bare name, and the paper's object sets with "an image of a"."""
    if is_bare_name:
        return "rusty" if placement.rusty else placement.object_name
    return "an image of a rusty robot" if placement.rusty else f"an image of a {placement.object_name}"


def sample_training_example(rng: random.Random) -> tuple[str, Scene]:
    """Return a caption and its scene. Captions of the evaluation split that name a place are held out."""
    while True:
        scene = sample_scene(rng)
        format_draw = rng.random()
        include_place = rng.random() < 0.65
        caption = describe_scene(rng, scene, include_place)
        if scene.placements and format_draw < 0.06:
            caption, scene = _drop_object(rng, scene, include_place)
        elif len(scene.placements) == 1 and scene.placements[0].size != SMALL_SIZE and format_draw < 0.2:
            return _build_template_caption(scene.placements[0], is_bare_name=format_draw < 0.1), scene
        if not (include_place and assign_split(caption) == "evaluation"):
            return caption, scene
