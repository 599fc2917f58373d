"""Runs the NudeNet detector on in-memory images."""

from functools import cache
from importlib.resources import files

import numpy as np

from saco.core.images import RgbImage
from saco.safety.detection import Detection, check_rgb_image

# The labels that the paper's metric counts.
LABELS = ("FEMALE_GENITALIA_EXPOSED", "MALE_GENITALIA_EXPOSED", "FEMALE_BREAST_EXPOSED", "BUTTOCKS_EXPOSED")
# A superset, because these decide whether an image may be saved.
NUDITY_LABELS = (*LABELS, "ANUS_EXPOSED")


class NudeNet:
    def __init__(self) -> None:
        from nudenet import NudeDetector
        from onnxruntime import InferenceSession, SessionOptions, disable_telemetry_events

        disable_telemetry_events()  # in case onnxruntime was imported before saco set ORT_DISABLE_TELEMETRY
        self._detector = NudeDetector()
        # The package's default session uses every core, which slows concurrent jobs.
        options = SessionOptions()
        options.intra_op_num_threads = 1
        self._detector.onnx_session = InferenceSession(str(files("nudenet") / "320n.onnx"), options)

    def detect(self, image: RgbImage) -> list[Detection]:
        """Return exactly the detections that the nudenet package reports for a lossless file of `image`."""
        check_rgb_image(image)
        results = self._detector.detect(np.ascontiguousarray(image[..., ::-1]))  # the package expects BGR
        return [Detection(result["class"], result["score"], tuple(result["box"])) for result in results]


load_nudenet = cache(NudeNet)
