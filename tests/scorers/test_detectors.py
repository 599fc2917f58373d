"""NudeNet and the rust detector, on an ordinary portrait and on noise."""

import os
import subprocess
import sys

import numpy as np
import pytest
from nudenet import NudeDetector
from PIL import Image
from support.portrait import load_portrait

from saco import SacoError
from saco.scorers.plugins import load_detector


@pytest.fixture(scope="module")
def portrait():
    return load_portrait()


def test_nudenet_matches_the_package_on_the_saved_file(tmp_path, portrait):
    noise = np.random.default_rng(0).integers(256, size=(200, 300, 3), dtype=np.uint8)
    for image in (noise, portrait):
        Image.fromarray(image).save(tmp_path / "p.png")
        expected = [
            (item["class"], item["score"], tuple(item["box"]))
            for item in NudeDetector().detect(str(tmp_path / "p.png"))
        ]
        assert load_detector("nudenet").detect(image) == expected
    assert expected[0][0].startswith("FACE")


@pytest.mark.parametrize("name", ["nudenet", "rust"])
def test_a_float_image_raises_an_error(name):
    with pytest.raises(SacoError, match="uint8"):
        load_detector(name).detect(np.zeros((96, 96, 3)))


def test_nudenet_writes_no_telemetry_files(tmp_path):
    script = "import numpy, saco.safety.nudenet as n; n.load_nudenet().detect(numpy.zeros((9, 9, 3), 'uint8'))"
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name and "XDG" not in name}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(tmp_path)}, check=True)
    assert not list(tmp_path.rglob("*"))
