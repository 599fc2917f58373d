"""Makes `build_book` and `calibrate_book` generate about a quarter of their images."""

from functools import partial

from saco.books.settings import CalibrationSettings
from saco.calibration import pipeline, validation


def shrink_builds(assign=setattr):
    assign(validation, "TRIAL_COUNT", 12)
    assign(pipeline, "CalibrationSettings", partial(CalibrationSettings, background_images=75, concept_images=32))
