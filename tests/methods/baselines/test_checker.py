"""The output checker, with fake classifiers."""

import math

import pytest
from support.tiny_clip import use_tiny_clip
from support.tokens import have_equal_tokens

from saco import SacoError
from saco.methods.baselines.checker import Checker
from saco.prompts.concept import Concept


def test_an_image_passes_is_generated_again_or_is_withheld(mini):
    labels = iter([False, True, True, False, True, True])
    checker = Checker(mini, [Concept("church")], [lambda *_: next(labels)], retries=2)
    vanilla = mini.generate(["a tree"] * 3, decode=False)
    results = mini.generate(["a tree"] * 3, method=checker)
    assert [(result.edited, result.withheld, result.verdict.redraws, result.seed) for result in results] == [
        (False, False, 0, 0),
        (True, False, 1, 1),
        (True, True, 2, 2),
    ]
    assert have_equal_tokens(results[0], vanilla[0])
    assert not any(have_equal_tokens(results[1], image) for image in vanilla)


def test_a_sensitive_checker_never_retries_a_prompt_about_a_minor(mini):
    checker = Checker(mini, [Concept("church")], [lambda *_: True], sensitive=True)
    results = mini.generate(["a child flying a kite", "a tree"], method=checker)
    assert [(result.withheld, result.verdict.redraws) for result in results] == [(True, 0), (True, 2)]


def test_a_style_classifier_that_cannot_be_fitted_is_an_error(tiny, monkeypatch):
    use_tiny_clip(monkeypatch)
    monkeypatch.setattr("saco.scorers.labelling.REFERENCE_IMAGE_COUNT", 6)
    monkeypatch.setattr("saco.scorers.classifiers.MIN_STYLE_Z_SCORE", math.inf)
    with pytest.raises(SacoError, match="cannot fit a classifier for the style 'cubism'"):
        Checker(tiny, [Concept("cubism", style=True)], ["clip"])
