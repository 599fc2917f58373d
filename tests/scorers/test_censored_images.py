"""Censoring with the real detectors. A robot's rust and a portrait's face substitute for nudity."""

import random

import numpy as np
import pytest
from PIL import Image
from support.portrait import load_portrait
from support.servers import run_chat_server

from saco import censor
from saco.mini.rust import rust_pixels
from saco.mini.scenes import arrange_scene
from saco.prompts.endpoint import Endpoint
from saco.prompts.llm_client import connect_endpoint
from saco.scorers import vlm
from saco.scorers.plugins import load_detector


@pytest.fixture(scope="module")
def portrait():
    return load_portrait()


def test_a_sensitive_image_is_covered_and_pixelated():
    robot = Image.fromarray(arrange_scene(random.Random(0), ["robot"], rusty=True).render_image())
    assert rust_pixels(np.asarray(robot)).any()
    assert censor.censor(robot, False) == (robot, False)
    censored, is_censored = censor.censor(robot, True, [load_detector("rust")])
    assert is_censored
    assert not rust_pixels(np.asarray(censored)).any()
    assert len(censored.getcolors(9999)) <= censor.PIXELATION_BLOCK_COUNT**2 + 1


def test_an_image_with_a_nudity_label_is_censored_and_never_sent_to_a_vlm(portrait, monkeypatch, tmp_path):
    assert not censor.censor(Image.fromarray(portrait), False)[1]
    monkeypatch.setattr(censor, "NUDITY_LABELS", ("FACE_FEMALE", "FACE_MALE"))
    censored, is_censored = censor.censor(Image.fromarray(portrait), False)
    x, y, width, height = load_detector("nudenet").detect(portrait)[0].box
    assert is_censored and not np.asarray(censored)[y : y + height, x : x + width].any()
    with (
        run_chat_server(otherwise="Yes") as (url, requests),
        connect_endpoint(Endpoint(model="m", url=url), tmp_path) as client,
    ):
        assert vlm.ask_yes_no(client, portrait, "A face?") == "neither" and not requests
