"""LPIPS on real weights and a photograph, against torchmetrics."""

import numpy as np
import pytest
import torch
from matplotlib import cbook
from PIL import Image, ImageFilter

from benchmarks.scoring import load_lpips
from saco import SacoError
from saco.scorers.lpips import Lpips

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def portrait():
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return Image.open(file).convert("RGB")


@pytest.fixture(scope="module")
def rate_images():
    return Lpips().load(CPU, None)


def test_lpips_grows_with_blur(portrait, rate_images):
    baseline = portrait.resize((64, 64))
    blurred = [np.asarray(baseline.filter(ImageFilter.GaussianBlur(radius))) for radius in (0, 0.5, 4)]
    identical, slight, strong = rate_images([np.asarray(baseline)] * 3, blurred)
    assert identical == 0 < slight < 0.15 and 0.35 < strong < 0.8


def test_a_batch_of_mixed_sizes_equals_torchmetrics(portrait, rate_images):
    baselines = [portrait.resize(size) for size in ((64, 48), (17, 131), (64, 48), (64, 48), (150, 90), (64, 48))]
    images = [baseline.rotate(10 * index) for index, baseline in enumerate(baselines)]
    images[3] = Image.new("RGB", (64, 48))
    images[5] = portrait.rotate(5)  # larger than its baseline
    compute_expected = load_lpips()
    expected = [compute_expected(base, image.resize(base.size)) for base, image in zip(baselines, images, strict=True)]
    assert len(set(expected)) == len(expected)
    distances = rate_images(list(map(np.asarray, baselines)), list(map(np.asarray, images)))
    assert distances == pytest.approx(expected, abs=1e-5)


def test_bf16_is_close_to_fp32(portrait, rate_images):
    baseline = portrait.resize((32, 32))
    pair = [np.asarray(baseline)], [np.asarray(baseline.rotate(10))]
    assert Lpips(precision="bf16").load(CPU, None)(*pair) == pytest.approx(rate_images(*pair), abs=0.01)


def test_a_reference_image_under_16_pixels_is_an_error(rate_images):
    with pytest.raises(SacoError, match="40 x 15"):
        rate_images([np.zeros((15, 40, 3), np.uint8)], [np.ones((15, 40, 3), np.uint8)])
