"""FID, against torch-fidelity and a closed form."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

from saco.scorers.fid import compute_frechet_distance


@given(st.lists(st.integers(1, 30), min_size=2, max_size=5), st.integers(0, 99))
def test_batched_fid_matches_torch_fidelity(sizes, seed):
    rng = np.random.default_rng(seed)
    batches, real = [rng.normal(5, 2, (size + 3, 4)).astype(np.float32) for size in sizes], rng.normal(size=(40, 4))
    statistics = (
        fid_features_to_statistics(torch.tensor(features).double()) for features in (np.concatenate(batches), real)
    )
    [expected] = fid_statistics_to_metric(*statistics, verbose=False).values()
    assert compute_frechet_distance(iter(batches), [real]) == pytest.approx(expected, rel=1e-9)


def test_fid_of_a_shifted_set_is_the_squared_shift():
    features = np.random.default_rng(0).normal(size=(50, 4))
    assert compute_frechet_distance([features + 3], [features]) == pytest.approx(36, abs=1e-4)
