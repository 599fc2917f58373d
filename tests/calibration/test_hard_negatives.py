"""Selecting the classes that resemble an object, with real CLIP weights on the wide model, and their prompts."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import saco
from saco.calibration import hard_negatives
from saco.calibration.hard_negatives import build_class_prompts, select_similar_classes
from saco.core.seeds import SeedRanges
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.scorers.classifiers import load_classifier


@pytest.mark.parametrize(
    ("concept", "expected", "synonym"),
    [
        (Concept("tomato", also=("strawberry",)), "apple", "strawberry"),
        # The two names are as far apart as those of distinct classes, so only their images show that they are synonyms.
        (Concept("hoop ball"), None, "basketball"),
    ],
    ids=["also", "synonym"],
)
def test_similar_classes_exclude_the_concepts_other_names(monkeypatch, concept, expected, synonym):
    monkeypatch.setattr(hard_negatives, "CLASS_COUNT", 2)
    classifier = load_classifier("clip", concept, torch.device("cpu"))
    classes = select_similar_classes(saco.load("wide", device="cpu"), classifier, concept.name, SeedRanges())
    assert len(classes) == 2 and synonym not in classes
    assert expected is None or expected in classes


@pytest.mark.parametrize(("distractor", "expected"), [("car", False), ("bus", True)])
def test_a_near_synonym_is_not_distinct_even_if_its_images_differ(distractor, expected):
    classifier = load_classifier("clip", Concept("automobile"), torch.device("cpu"))
    distractor_embedding = classifier._distractor_embeddings[[classifier._distractor_names.index(distractor)]]
    assert classifier.is_distinct(distractor, distractor_embedding, classifier._concept_embeddings) == expected
    assert not classifier.is_distinct(distractor, distractor_embedding, distractor_embedding)


@given(st.integers(1, 200), st.lists(st.sampled_from(["castle", "house", "tent"]), unique=True))
def test_class_prompts_are_disjoint_and_never_name_the_concept(context_count, classes):
    contexts = [f"a {{}} near {noun} {index}" for index in range(context_count) for noun in ("Churches", "trees")]
    train, validation = build_class_prompts(Concept("church"), BackgroundPrompts(["a", "b", "c"], contexts), classes)
    assert len(train) == min(context_count, 20 * len(classes))
    assert len({*train, *validation}) == min(context_count, 36 * len(classes))
    assert all(prompt.split()[1] in classes and "trees" in prompt for prompt in train + validation)


def test_class_prompts_exclude_sensitive_contexts(pineapple_is_sensitive):
    background = BackgroundPrompts(["a", "b", "c"], ["a {} with a pineapple", "a {} at night"])
    assert build_class_prompts(Concept("church"), background, ["tent"]) == (["a tent at night"], [])
