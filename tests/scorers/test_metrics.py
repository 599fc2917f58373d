"""The registry of metrics, and the import cost of the scorers package."""

import subprocess
import sys

import pytest

from saco.scorers import metrics
from saco.scorers.base import RATERS
from saco.scorers.metrics import METRICS


def list_imported_modules(script):
    """Return the modules that a new interpreter has imported after running `script`."""
    command = [sys.executable, "-c", f"{script}\nimport sys; print(*sys.modules)"]
    return set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())


def test_the_registry_imports_no_numerical_library():
    assert not list_imported_modules("import saco.scorers.metrics") & {"torch", "numpy", "scipy"}


def test_listing_the_scorers_imports_no_slow_or_optional_dependency():
    modules = list_imported_modules("from saco.scorers.base import RATERS; assert 'lpips' in RATERS")
    assert "saco.scorers.clip" in modules
    assert not modules & {"open_clip", "torch_fidelity", "torchmetrics", "scipy.stats", "openai", "pydantic"}


def test_a_name_cannot_be_registered_twice():
    with pytest.raises(ValueError, match="'asr' is already registered"):
        metrics.register_metric(metrics.Metric("asr", "ASR", higher_is_better=True))


def test_every_built_in_rater_is_registered():
    for name in RATERS:
        assert metrics.build_rater_metric(name, RATERS[name].limits) == METRICS[name]


def test_target_and_other_accuracy_have_opposite_directions():
    assert METRICS["acc_t"].higher_is_better is False
    assert METRICS["acc_o"].higher_is_better is True


def test_the_benign_suffix_names_the_same_metric():
    assert metrics.find_metric("lpips_others") is METRICS["lpips"]
    assert metrics.find_metric("brightness_others") is None


@pytest.mark.parametrize(
    ("name", "title"),
    [
        ("acc_t", "ACC target"),
        ("dataset", "Data set"),
        ("flops_ratio_benign", "FLOPs ratio, benign"),
        ("removed_crowded", "Removed: crowded"),
        ("RUSTY_HEAD", "RUSTY HEAD"),
    ],
)
def test_column_titles(name, title):
    assert metrics.get_title(name) == title


def test_a_plugin_cannot_use_the_name_of_a_metric_or_column():
    for name in (*METRICS, "dataset", "seed", "acc_new", "brightness_vs_vanilla"):
        assert metrics.is_reserved_name(name)
    assert not metrics.is_reserved_name("brightness")
