import tempfile
from pathlib import Path

import pytest
import torch
from support.golden import GoldenDirectory


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        cases = GoldenDirectory(metafunc.config.getoption("--golden")).index["cases"]
        metafunc.parametrize("case", sorted(cases, key=lambda name: cases[name].get("model", "")))


@pytest.fixture(scope="session")
def golden(request):
    torch.backends.cudnn.allow_tf32 = False  # the tolerances are for true fp32
    with tempfile.TemporaryDirectory() as scratch_directory:
        yield GoldenDirectory(
            request.config.getoption("--golden"), Path(scratch_directory), request.config.getoption("--device")
        )
