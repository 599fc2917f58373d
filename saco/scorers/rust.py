"""The rust detector of the synthetic dataset. Its implementation is in `saco.mini`."""

from saco.mini import rust
from saco.safety.detection import Detector
from saco.scorers.base import DetectorJudge


class RustJudge(DetectorJudge):
    name = "rust"
    labels = rust.LABELS

    def load(self) -> Detector:
        return rust.RustDetector()
