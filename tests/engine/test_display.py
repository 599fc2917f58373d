"""What a notebook displays, and therefore stores."""

import io

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from PIL import Image
from support.commands import is_pixelated


def get_displayed_images(value):
    bundle, _ = DisplayFormatter().format(value)
    return [np.asarray(Image.open(io.BytesIO(data))) for kind, data in bundle.items() if kind.startswith("image/")]


def test_a_generation_displays_its_image(mini):
    [result] = mini.generate(["a rusty robot"])
    [pixels] = get_displayed_images(result)
    assert np.array_equal(pixels, result.image) and "a rusty robot" in repr(result)


@pytest.mark.parametrize("attribute", [None, "image"])
def test_a_sensitive_generation_and_its_image_display_pixelated(mini, attribute):
    [result] = mini.generate(["a rusty robot"], sensitive=True)
    [pixels] = get_displayed_images(getattr(result, attribute) if attribute else result)
    assert is_pixelated(pixels) and not is_pixelated(np.asarray(result.image))
    assert "robot" not in repr(result)


def test_reprs_are_one_short_line(mini, books):
    [result] = mini.generate(["a church " * 500], decode=False)
    for value in (mini, books("church"), type(books("church")).merge([books("church")] * 50), result):
        assert len(repr(value)) < 130 and "\n" not in repr(value)
