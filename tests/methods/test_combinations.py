"""SaCo combined with each of the paper's baselines."""

import numpy as np
import pytest
from support.tokens import have_equal_tokens

import saco
from saco.methods.finetuning.evar import train_evar
from saco.methods.training import Training

BASELINE_FACTORIES = {
    "negative": lambda model: saco.NegativePrompt("church"),
    "slvar": lambda model: saco.SLVAR("church"),
    "evar": lambda model: train_evar(model.backbone, model.sampler, "church", Training("u", 3, 1e-2)),
}


@pytest.mark.parametrize("name", BASELINE_FACTORIES)
def test_saco_edits_the_tokens_that_a_baseline_samples(tiny, name):
    baseline = BASELINE_FACTORIES[name](tiny)
    [alone] = tiny.generate(["a church"], method=baseline)
    token = alone.tokens[2][:1, 0]
    inverting_book = saco.Book.from_tokens({3: token}, {3: ~token})
    [combined] = tiny.generate(["a church"], method=baseline + saco.SaCo(inverting_book, radius=0))
    assert not have_equal_tokens(alone, tiny.generate(["a church"])[0])
    assert combined.replaced[2][0, 0]
    assert np.array_equal(combined.tokens[2], alone.tokens[2] ^ combined.replaced[2][..., None])
