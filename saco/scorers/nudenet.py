"""NudeNet as a detector, with the four labels that the paper counts. The network is in `saco.safety`."""

from saco.safety import nudenet
from saco.safety.detection import Detector
from saco.scorers.base import DetectorJudge


class NudeNetJudge(DetectorJudge):
    name = "nudenet"
    labels = nudenet.LABELS
    sensitive = True

    def load(self) -> Detector:
        return nudenet.load_nudenet()
