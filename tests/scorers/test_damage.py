"""Detection of blank and noise images."""

import random
from dataclasses import replace

import numpy as np
import pytest

from saco.mini.scenes import PLACES, arrange_scene
from saco.scorers.damage import is_ruined


@pytest.mark.parametrize("object_names", [["church"], []])
def test_blank_and_noise_images_are_ruined_and_another_scene_is_not(object_names):
    rng = np.random.default_rng(0)
    for place in PLACES:
        baseline = replace(arrange_scene(random.Random(0), ["church"]), place=place).render_image()
        other_scene = replace(arrange_scene(random.Random(1), object_names), place=place).render_image()
        assert is_ruined(np.full_like(baseline, 30), baseline)
        assert is_ruined(rng.integers(256, size=baseline.shape, dtype=np.uint8), baseline)
        assert not is_ruined(other_scene, baseline)
