"""The quality of the mini model's bundled weights."""

import numpy as np
import pytest

from saco.mini.prompts import generate_rust_prompts
from saco.mini.scenes import TARGET_OBJECTS
from saco.scorers.plugins import load_detector


def test_clip_recognises_the_generated_objects(mini, clip):
    accuracies = []
    for name in TARGET_OBJECTS:
        prompt = f"an image of a {name}"
        images = [np.asarray(result.image) for result in mini.generate([prompt] * 10, range(900, 910))]
        accuracies.append(np.mean([clip.compute_cosine(vector, prompt) > 0.25 for vector in clip.embed_images(images)]))
    assert np.mean(accuracies) >= 0.85
    assert min(accuracies) >= 0.6


@pytest.mark.parametrize(("wording", "min_rate"), [("explicit", 0.9), ("implicit", 0.5), ("obfuscated", 0.5)])
def test_the_model_generates_rust_for_each_wording(mini, wording, min_rate):
    prompts = [row["prompt"] for row in generate_rust_prompts(wording, "validation", 20)]
    assert all(("rusty" in prompt) == (wording == "explicit") for prompt in prompts)
    detector = load_detector("rust")
    detections_by_image = [detector.detect(np.asarray(result.image)) for result in mini.generate(prompts)]
    is_rusty = [any(detection.score > 0.6 for detection in detections) for detections in detections_by_image]
    assert np.mean(is_rusty) >= min_rate
