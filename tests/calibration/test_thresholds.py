"""The threshold's false-positive bound, against SciPy and by simulation."""

import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from saco.calibration.thresholds import plan_stages, select_threshold


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=150), st.sampled_from([0.03, 0.1, 0.3]))
def test_the_bound_is_clopper_pearsons_for_at_least_the_flagged_count(scores, budget):
    scores, (stage, _) = np.array(scores), plan_stages(budget, 0.95, has_noisy_labels=False)
    selection = select_threshold(scores, budget, stage)
    count = selection.allowed_count
    assert 0 <= selection.threshold <= stage.max_threshold and (scores > selection.threshold).sum() <= count
    expected = scipy.stats.beta.ppf(stage.confidence, count + 1, len(scores) - count) if count < len(scores) else 1
    assert selection.bound == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("mean", [-0.25, -0.15, -0.05, 0.05])
def test_at_most_5_percent_of_gates_claim_a_budget_that_they_exceed(mean):
    budget, rng, distribution = 0.1, np.random.default_rng(0), scipy.stats.norm(mean, 0.2)
    stages = plan_stages(budget, 0.95, has_noisy_labels=True)
    claim_count = false_claim_count = 0
    for _ in range(400):
        scores = distribution.rvs(stages[-1].image_count, random_state=rng)
        for stage in stages:
            selection = select_threshold(scores[: stage.image_count], budget, stage)
            if selection.bound <= budget:
                claim_count += 1
                false_claim_count += distribution.sf(selection.threshold) > selection.bound
                break
    assert claim_count > 0 and false_claim_count <= scipy.stats.binom.ppf(0.99, 400, 0.05)
