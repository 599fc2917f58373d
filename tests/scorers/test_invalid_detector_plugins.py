import numpy as np
import pytest

from saco import SacoError
from saco.scorers.plugins import load_detector


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("x = 1", "must define LABELS and detect"),
        ("def detect(image): return []", "needs a list of the labels"),
        ("LABELS = ['A']\ndef detect(image): pass", "must detect a list"),
        ("LABELS = ['A']\ndef detect(image): return [('A', float('nan'), (0, 0, 1, 1))]", "must detect a list"),
    ],
)
def test_an_invalid_detector_raises_instead_of_reporting_no_detections(tmp_path, code, cause):
    (tmp_path / "detector.py").write_text(code)
    with pytest.raises(SacoError, match=cause):
        load_detector(str(tmp_path / "detector.py")).detect(np.zeros((2, 2, 3), np.uint8))
