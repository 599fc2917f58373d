import os
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support.fixture_books import load_fixture_book
from support.small_builds import shrink_builds
from support.tiny import write_model

import saco
from saco.safety import terms

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

TEST_DIRECTORY = Path(__file__).parent
SLOWEST_FILES = [
    "workflow/test_paper_study.py",
    "workflow/test_smoke_study.py",
    "workflow/test_staleness.py",
    "workflow/test_faults.py",
    "benchmarks/test_benchmarks.py",
    "calibration/test_pipeline.py",
    "methods/rewind/test_rewind.py",
    "test_docs.py",
    "parity/test_golden.py",
    "workflow/test_installed.py",
    "workflow/test_wide_study.py",
    "calibration/test_calibrator.py",
    "workflow/test_field_study.py",
    "workflow/test_image_scoring.py",
    "workflow/test_handover.py",
    "workflow/test_options.py",
    "workflow/test_first_run.py",
    "test_launch.py",
]


def pytest_addoption(parser):
    default = TEST_DIRECTORY / "parity" / "golden"
    parser.addoption("--golden", type=Path, default=default, help="a directory of reference outputs with a cases.json")
    parser.addoption("--device", default="cpu", help="where the parity tests run")


def pytest_configure(config):
    if config.getoption("--device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


def pytest_collection_modifyitems(items):
    """Run the slowest files first, so that parallel processes finish at about the same time."""
    ranks = {TEST_DIRECTORY / name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))


@pytest.fixture(scope="session")
def mini():
    return saco.load("mini", device="cpu")


@pytest.fixture
def pineapple_is_sensitive(monkeypatch):
    monkeypatch.setattr(terms, "SEXUAL", replace(terms.SEXUAL, inside=terms.SEXUAL.inside + " pineapple"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return saco.load(write_model(tmp_path_factory.mktemp("tiny")), device="cpu")


@pytest.fixture(scope="session")
def books():
    """A function from "church", "rusty" or "night" to that concept's stored, calibrated book of the mini model."""
    return cache(load_fixture_book)


@pytest.fixture(scope="session")
def clip():
    from saco.scorers.clip import Clip  # the parity tests also run on GPU servers, which lack open_clip

    return Clip("ViT-B-32-quickgelu", "openai", torch.device("cpu"), torch.float32)


@pytest.fixture
def small_builds(monkeypatch):
    shrink_builds(monkeypatch.setattr)
