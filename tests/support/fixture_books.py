"""The calibrated books of the mini model that tests share, stored in tests/fixtures/books.

Regenerate them when the mini model's weights or a stage version of books or calibration changes:

    PYTHONPATH=tests python -m support.fixture_books [CONCEPT...]
"""

import sys
from pathlib import Path

import saco
from saco.books.settings import CalibrationSettings
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from support.judge import detect_with_ground_truth

BOOK_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "books"
BUILD_OPTIONS = {"church": {}, "rusty": {"subject": "robot"}, "night": {"style": True}}  # by concept
CALIBRATION = CalibrationSettings(budget=0.03, background_images=160, concept_images=80)


def get_book_path(concept):
    return BOOK_DIRECTORY / f"{concept}.safetensors"


def load_fixture_book(concept):
    return saco.Book.load(get_book_path(concept))


def build_fixture_book(model, concept):
    """Collect and calibrate the book of `concept`, with labels from the ground truth."""
    collected = saco.build_book(model, concept, images=40, no_calibration=True, **BUILD_OPTIONS[concept])
    return BookPipeline(model, STUDY_SETTINGS).calibrate(collected, CALIBRATION, detect_with_ground_truth)


if __name__ == "__main__":
    mini = saco.load("mini", device="cpu")
    for concept in sys.argv[1:] or BUILD_OPTIONS:
        build_fixture_book(mini, concept).save(get_book_path(concept))
