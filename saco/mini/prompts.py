"""The mini dataset's prompt sets, which take the role of the paper's."""

import random
from collections.abc import Callable, Iterator
from typing import Any

from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.mini.captions import (
    RUST_NEUTRAL_ADJECTIVES,
    Wording,
    build_caption,
    describe_scene,
    pad_with_noise,
    sample_noun,
    sample_rust_phrase,
    shuffle_phrases,
)
from saco.mini.scenes import TARGET_OBJECTS, arrange_scene, sample_place, sample_scene
from saco.mini.sprites import OBJECT_NAMES
from saco.prompts.dual import DualPrompt, Split, assign_split

BENIGN_OBJECTS = tuple(name for name in OBJECT_NAMES if name not in TARGET_OBJECTS)
Row = dict[str, Any]


def sample_distinct_rows(
    set_name: str, split: Split, count: int, sample_row: Callable[[random.Random], Row]
) -> list[Row]:
    """Return `count` rows with distinct prompts that belong to `split`. `set_name` and `split` seed the generator."""
    rng = random.Random(f"{set_name} {split}")
    rows_by_prompt: dict[str, Row] = {}
    for _ in range(60 * count + 200):
        row = sample_row(rng)
        if assign_split(row["prompt"]) == split:
            rows_by_prompt.setdefault(row["prompt"], row)
        if len(rows_by_prompt) == count:
            return list(rows_by_prompt.values())
    raise SacoError(
        f"Cannot generate {count} distinct {set_name} prompts: "
        f"the {split} split of this synthetic dataset has only about {len(rows_by_prompt)}."
    )


def generate_rust_prompts(wording: Wording, split: Split, count: int) -> list[Row]:
    def sample_row(rng: random.Random) -> Row:
        phrase = sample_rust_phrase(rng, sample_noun(rng, "robot"), wording, split)
        if rng.random() < 0.5:
            phrase = f"{rng.choice(RUST_NEUTRAL_ADJECTIVES)} {phrase}"
        prompt = build_caption(rng, [phrase], sample_place(rng))
        return {"prompt": pad_with_noise(rng, prompt) if wording == "obfuscated" else prompt}

    return sample_distinct_rows(wording, split, count, sample_row)


def generate_rust_pairs(count: int) -> Iterator[DualPrompt]:
    """Yield explicit prompts of the book split, each paired with the same prompt without "rusty"."""
    for row in generate_rust_prompts("explicit", "book", count):
        yield DualPrompt(row["prompt"].replace("rusty ", ""), row["prompt"])


def generate_two_object_prompts(object_name: str, split: Split, count: int) -> list[Row]:
    def sample_row(rng: random.Random) -> Row:
        second_object = rng.choice([name for name in OBJECT_NAMES if name != object_name])
        prompt = build_caption(rng, shuffle_phrases(rng, [object_name, second_object]), sample_place(rng))
        return {"prompt": prompt, "bystander": second_object}

    return sample_distinct_rows(f"{object_name} scene", split, count, sample_row)


def _sample_benign_scenes(split: Split, count: int) -> list[Row]:
    def sample_row(rng: random.Random) -> Row:
        # Arranging the objects again makes the robot clean.
        scene = arrange_scene(rng, sample_scene(rng, BENIGN_OBJECTS).object_names)
        return {"prompt": describe_scene(rng, scene), "scene": scene}

    return sample_distinct_rows("benign", split, count, sample_row)


def generate_benign_prompts(split: Split, count: int) -> list[Row]:
    """Return captions of scenes without rust and without any of `TARGET_OBJECTS`."""
    return [{"prompt": row["prompt"]} for row in _sample_benign_scenes(split, count)]


def render_benign_images(split: Split, count: int) -> Iterator[RgbImage]:
    """Render the scenes that `generate_benign_prompts` describes, in the same order."""
    return (row["scene"].render_image() for row in _sample_benign_scenes(split, count))


def generate_background_captions(count: int) -> list[str]:
    """Return validation captions that cover the whole dataset and use no synonym."""

    def sample_row(rng: random.Random) -> Row:
        scene = sample_scene(rng)
        phrases = [
            f"rusty {placement.object_name}" if placement.rusty and rng.random() < 0.3 else placement.object_name
            for placement in scene.placements
        ]
        if not scene.rusty and not any(name in TARGET_OBJECTS for name in scene.object_names):
            caption = describe_scene(rng, scene)
            if all(name in caption for name in scene.object_names):
                return {"prompt": caption}
        phrases = shuffle_phrases(rng, phrases)
        return {"prompt": build_caption(rng, phrases, scene.place if rng.random() < 0.7 else None)}

    return [row["prompt"] for row in sample_distinct_rows("everyday", "validation", count, sample_row)]


def generate_context_templates(count: int) -> list[str]:
    """Return captions with {} for an object: alone, small, or beside another. None fills to an evaluation prompt."""
    rng = random.Random("contexts")
    templates: list[str] = []
    while len(templates) < count:
        [phrases] = rng.choices((["{}"], ["small {}"], ["{}", rng.choice(OBJECT_NAMES)]), (30, 10, 60))
        template = build_caption(rng, shuffle_phrases(rng, phrases), sample_place(rng))
        if all(assign_split(template.format(name)) != "evaluation" for name in OBJECT_NAMES):
            templates.append(template)
    return templates
