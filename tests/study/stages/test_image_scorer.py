"""`ImageScorer`'s loading and error propagation, with the tiny CLIP."""

import numpy as np
import pytest
import torch
from support.tiny_clip import TINY_CLIP, load_tiny_clip, use_tiny_clip, write_tiny_clip
from support.workflow import load_study_config

from saco import SacoError
from saco.prompts.concept import Concept
from saco.scorers.classifiers import load_classifier
from saco.study.planning.plan import Plan
from saco.study.stages.image_scorer import ImageScorer


def test_an_error_in_a_background_detector_is_raised():
    config = load_study_config(scorers={"truth": None})
    scorer, wrong_size = ImageScorer(config.scorers, "cpu"), np.zeros((8, 8, 3), np.uint8)
    scorer.clip = load_tiny_clip()
    scores = scorer.score_images(
        Plan(config).all_sets["explicit.rust"], [{"prompt": "a robot"}], [wrong_size], None, []
    )
    with pytest.raises(SacoError, match="96 px"):
        next(scores)


def test_clip_defaults_to_fp32(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tiny_clip(tmp_path)
    assert load_study_config().scorers.clip.precision is None
    scorer = ImageScorer(load_study_config(scorers={"clip": TINY_CLIP}).scorers, "cpu")
    assert scorer.clip.dtype == torch.float32


def test_the_fake_scorer_replaces_clip_in_scorers_and_judges(monkeypatch):
    use_tiny_clip(monkeypatch)
    assert ImageScorer(load_study_config().scorers, "cpu").clip is load_tiny_clip()
    image = np.zeros((32, 32, 3), np.uint8)
    classifier = load_classifier("clip", Concept("church"), torch.device("cpu"))
    assert classifier._clip is load_tiny_clip()
    assert classifier.classify_images([image], [[image]]).shape == (1,)
