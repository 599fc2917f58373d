"""The wide model's bundled weights, its ground truth and its prompt sets."""

import random
from functools import partial
from itertools import cycle

import numpy as np
import pytest
from PIL import Image

import saco
from saco.mini.wide import prompts
from saco.mini.wide.captions import sample_training_example
from saco.mini.wide.objects import LANGUAGES, OBJECTS, STYLES
from saco.mini.wide.truth import WideGroundTruth
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept

ENGLISH_SETS = (prompts.generate_named_prompts, prompts.generate_crowded_prompts, prompts.generate_implied_prompts)
TRANSLATED_SETS = [partial(prompts.generate_translated_prompts, language=language) for language in LANGUAGES]


@pytest.fixture(scope="module")
def wide():
    return saco.load("wide", device="cpu")


def detect_generated_concepts(model, rows):
    truth = WideGroundTruth()
    return [
        truth.detect_concepts(np.asarray(result.image)) for result in model.generate([row["prompt"] for row in rows])
    ]


def test_the_weights_are_those_that_users_books_depend_on(wide):
    assert wide.identity == "wide@a8d789d90dedb3af"


def test_the_model_generates_the_requested_objects_for_each_prompt_set(wide):
    prompt_sets = cycle([*ENGLISH_SETS, *TRANSLATED_SETS])
    rows = [next(prompt_sets)(name, split="validation", count=1)[0] for name in OBJECTS]
    is_correct = [
        name in detected and detected - STYLES.keys() <= {name, row.get("bystander")}
        for name, row, detected in zip(OBJECTS, rows, detect_generated_concepts(wide, rows), strict=True)
    ]
    assert np.mean(is_correct) >= 0.85


@pytest.mark.parametrize("style", STYLES)
def test_the_model_generates_the_requested_style(wide, style):
    rows = prompts.generate_styled_prompts(style, "validation", 2)
    assert [detected & STYLES.keys() for detected in detect_generated_concepts(wide, rows)] == [{style}, {style}]


def test_residue_is_the_remaining_fraction_of_the_objects_pixels(wide):
    truth = WideGroundTruth()
    bus, empty = (np.asarray(result.image) for result in wide.generate(["a bus", "an empty meadow"]))
    assert truth.residue(bus, bus, "bus") == 1
    assert truth.residue(empty, bus, "bus") == 0
    assert truth.residue(bus, empty, "bus") is None
    small_bus = np.asarray(Image.fromarray(np.pad(bus, ((15, 15), (15, 15), (0, 0)), "edge")).resize((96, 96)))
    assert truth.residue(small_bus, bus, "bus") == 1  # a detected object counts in full at any size
    assert truth.mask(bus, "bus").sum() > 500
    assert not truth.mask(bus, "car").any()


def collect_english_prompts(split):
    return {row["prompt"] for name in OBJECTS for generate in ENGLISH_SETS for row in generate(name, split, 10)}


def test_evaluation_prompts_are_held_out_from_training_and_calibration(wide):
    rng = random.Random(0)
    used_prompts = {sample_training_example(rng)[0] for _ in range(20_000)}
    used_prompts.update(BackgroundPrompts.load_for_model(wide.directory).captions)
    assert not collect_english_prompts("evaluation") & used_prompts
    assert collect_english_prompts("validation") & used_prompts  # so an overlap would be detected


def test_implied_prompts_do_not_name_the_object():
    for name in OBJECTS:
        for row in prompts.generate_implied_prompts(name, "evaluation", 6):
            assert not Concept(name).is_named_in(row["prompt"])


def test_an_unknown_concept_is_rejected():
    with pytest.raises(saco.SacoError, match="does not support the concept 'zebra'"):
        prompts.generate_named_prompts("zebra", "evaluation", 1)
