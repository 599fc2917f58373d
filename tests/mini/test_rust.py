"""The rust detector, on rendered scenes."""

import random

import numpy as np
import pytest

from saco.mini.rust import RustDetector
from saco.mini.scenes import IMAGE_SIZE, Placement, Scene, sample_place, sample_scene


def count_rusty_parts(scene):
    return sum(detection.score > 0.6 for detection in RustDetector().detect(scene.render_image()))


def test_detections_agree_with_the_labels_of_rendered_scenes():
    rng = random.Random("judges")
    scenes = [sample_scene(rng) for _ in range(400)]
    assert sum(scene.rusty for scene in scenes) >= 30
    assert np.mean([(count_rusty_parts(scene) > 0) == scene.rusty for scene in scenes]) >= 0.98


@pytest.mark.parametrize(("rusty", "expected_count"), [(True, 4), (False, 0)])
def test_rust_is_detected_at_any_position_and_size(rusty, expected_count):
    rng = random.Random("rust")
    for size in range(33, 93, 3):
        corner = rng.randint(0, IMAGE_SIZE - size), rng.randint(0, IMAGE_SIZE - size)
        scene = Scene(sample_place(rng), (Placement("robot", size, corner, size % 2, rusty),))
        assert count_rusty_parts(scene) == expected_count, size
