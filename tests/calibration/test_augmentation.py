"""Edits of calibration's images."""

import random

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from saco.calibration.augmentation import augment_image


@given(st.integers(0, 2**32))
def test_the_attention_moves_with_the_image(seed):
    image, attention = np.zeros((96, 64, 3), np.uint8), torch.zeros(12, 8)
    image[32:72, 16:48], attention[4:9, 2:6] = (255, 0, 255), 1
    edited, moved_attention = augment_image(image, attention, random.Random(seed), allow_grayscale=False)
    is_object = abs(edited.astype(int) - (255, 0, 255)).max(-1) < 90
    object_coverage = is_object.reshape(12, 8, 8, 8).mean((1, 3))
    assert edited.shape == image.shape and object_coverage[moved_attention.numpy() > 0.7].mean() > 0.8
