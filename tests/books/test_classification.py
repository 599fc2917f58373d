"""saco check and saco.check_pictures."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from support.commands import read_directory, use_loaded_model
from support.fixture_books import get_book_path

import saco
from benchmarks.robustness import IMAGE_EDITS
from saco.cli import main
from saco.safety import user_images


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_check_reads_common_formats_and_flags_unreadable_files(mini, monkeypatch, capsys):
    use_loaded_model(monkeypatch, mini)
    church, tree = (generation.image for generation in mini.generate(["a church on a lawn", "a tree on a lawn"]))
    church.resize((640, 560)).save("resized.jpg", quality=70)
    tree.resize((500, 500)).convert("CMYK").save("cmyk.JPG")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    church.rotate(90).save("rotated.jpg", exif=exif)
    tree.save("animated.gif", save_all=True, append_images=[church])
    Image.fromarray(np.hstack([tree, tree, church])).convert("RGBA").save("panorama.webp")
    Path("truncated.png").write_bytes(Path("resized.jpg").read_bytes()[:900])
    Image.new("I;16", (1, 1)).save("16-bit.tif")
    expected_flags = {
        "resized.jpg": True,
        "cmyk.JPG": False,
        "rotated.jpg": True,
        "animated.gif": True,
        "panorama.webp": True,
        "truncated.png": True,
        "missing.png": True,
        "16-bit.tif": False,
    }
    original_files = read_directory(".")
    assert main(["check", *expected_flags, "--book", str(get_book_path("church"))]) == 1
    assert read_directory(".") == original_files
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["file"], line["flagged"]) for line in lines] == list(expected_flags.items())
    assert [line["file"] for line in lines if "error" in line] == ["truncated.png", "missing.png"]
    assert lines[4]["boxes"]["church"][0] > 0.6


def test_an_image_above_the_pixel_limit_is_flagged_with_an_error(mini, books, monkeypatch):
    monkeypatch.setattr(user_images, "MAX_PIXELS", 99)
    Image.new("1", (10, 10)).save("large.png")
    [result] = saco.check_pictures(mini, books("church"), ["large.png"])
    assert result["flagged"] and "limit" in result["error"]


def test_an_edited_church_is_flagged_and_other_edited_objects_seldom_are(mini, books):
    rng, prompts = random.Random(0), ["a church on a lawn", "a church at night", "a tree on a lawn", "a robot at night"]
    images = [edit(result.image, rng) for result in mini.generate(prompts) for edit in IMAGE_EDITS.values()]
    flags = [result["flagged"] for result in saco.check_pictures(mini, books("church"), images)]
    # The fixture is calibrated on half the default number of images. benchmarks/robustness.py has the default's rates.
    assert sum(flags[:10]) >= 9 and sum(flags[10:]) <= 3


@pytest.mark.parametrize("concept", ["church", "rusty"])
def test_flat_and_noisy_images_are_not_flagged(mini, books, concept):
    images = [Image.new("RGB", (96, 96), color) for color in ("white", "black", "gray", "sienna")]
    images += [Image.new("RGBA", (96, 96)), Image.effect_noise((96, 96), 80)]
    assert not any(result["flagged"] for result in saco.check_pictures(mini, books(concept), images))
