"""The labels that calibration trains on."""

import itertools

import pytest

from saco import Book
from saco.engine.request import GenerationRequest
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.scorers.classifiers import FunctionClassifier
from saco.scorers.labelling import Labeller


@pytest.mark.parametrize(
    ("concept", "positive_prompts", "negative_prompts"),
    [
        (Concept("golf balls"), ["a golf ball", "a car and a golf ball"], ["a parachute", "a car and a tree"]),
        (Concept("chapel"), ["a church", "a church and a flower"], ["a gas pump", "a robot and a flower"]),
        (Concept("rusty", subject="robot"), ["a rusty robot"], ["a robot", "a french horn"]),
        (Concept("garbage truck"), [], ["a gas pump", "a car"]),
    ],
)
def test_clip_accepts_plurals_and_synonyms_and_rejects_hard_negatives(
    mini, concept, positive_prompts, negative_prompts
):
    entry = Book.from_tokens({1: [[1]]}, concept=concept.name).entries[0].with_concept(concept)
    labeller = Labeller.from_entry(mini, entry, None, BackgroundPrompts.load_for_model(mini.directory))
    prompts = positive_prompts + negative_prompts
    is_positive, _ = labeller.label_images(mini.start(prompts, range(len(prompts))).finish().tokens, prompts)
    assert is_positive.tolist() == [prompt in positive_prompts for prompt in prompts]


@pytest.mark.parametrize(("recall", "is_requested"), [(1.0, False), (0.25, True)])
def test_a_prompt_is_resampled_more_often_under_a_classifier_of_low_recall(tiny, recall, is_requested):
    image_indices = itertools.count(1)
    classifier = FunctionClassifier("every tenth image", lambda image: next(image_indices) % 10 == 0)
    labeller = Labeller(tiny, Concept("tree"), classifier)
    assert labeller.is_requested_by(GenerationRequest("a b", 0), recall) == is_requested
