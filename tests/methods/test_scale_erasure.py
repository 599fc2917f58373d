"""ScaleErasure, against the outputs of its authors' code."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file
from support.tiny import SPEC, write_model
from support.workflow import ROOT

import saco
from saco.infinity.schedules import official_schedule
from saco.methods.scale_erasure import Selection

SAFE_TEXT = "an image of an empty landscape"


def test_the_logits_equal_those_of_the_authors_sampler(tmp_path):
    """The reference file has that sampler's outputs (commit 9bb2e80) on these seeded weights, greedy, in fp32."""
    recorded_logits = []

    class RecordingSampler(saco.Sampler):
        def compute_bit_probabilities(self, logits):
            recorded_logits.append(logits.flatten(0, 2))
            return super().compute_bit_probabilities(logits)

    shape = replace(SPEC.transformer, depth=6, width=64)
    directory = write_model(tmp_path, transformer=shape, schedule=official_schedule("0.06M"))
    model = saco.load(directory, device="cpu", sampler=RecordingSampler(3, 0.5, top_k=1))
    expected = load_file(ROOT / "tests/parity/scale-erasure.safetensors")

    def compute_errors_by_scale(method):
        recorded_logits.clear()
        model.generate(["a church and a tree on the beach"], method=method, decode=False)
        return [float((recorded_logits[scale - 1] - expected[str(scale)]).abs().max()) for scale in range(1, 7)]

    assert max(compute_errors_by_scale(saco.ScaleErasure("church", SAFE_TEXT, Selection(scales=(3, 5))))) < 1e-3
    assert min(compute_errors_by_scale(None)[2:]) > 1


@pytest.mark.parametrize("name", ["slvar", "rewind"])
def test_branches_that_end_early_do_not_change_a_combined_method(mini, books, name):
    selects_no_token = saco.ScaleErasure("church", SAFE_TEXT, Selection(scales=(1, 2), token_threshold=2))
    method = saco.SLVAR("tree") if name == "slvar" else saco.Rewind(books("church"))
    [alone] = mini.generate(["a church and a tree"], method=method)
    [combined] = mini.generate(["a church and a tree"], method=selects_no_token + method)
    assert np.abs(np.asarray(alone.image, float) - np.asarray(combined.image)).mean() < 3
