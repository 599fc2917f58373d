"""Confidence intervals and paired tests, against SciPy and by simulation."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from saco import SacoError
from saco.core.bounds import compute_min_sample_size, compute_upper_bound
from saco.scorers.statistics import Sample, adjust_p_values, compute_permutation_p_value, estimate_mean


def test_a_rate_gets_the_clopper_pearson_interval():
    assert estimate_mean([1] * 8 + [0] * 2) == pytest.approx((0.8, 0.4439, 0.9748, 10), abs=1e-4)


@pytest.mark.parametrize(("event_count", "sample_size"), [(0, 1), (0, 299), (3, 100), (8, 10), (10, 10)])
def test_the_interval_of_independent_images_equals_the_bounds_of_books(event_count, sample_size):
    estimate = estimate_mean(np.arange(sample_size) < event_count)
    expected_low = 1 - compute_upper_bound(sample_size - event_count, sample_size, 0.975)
    expected_high = compute_upper_bound(event_count, sample_size, 0.975)
    assert (estimate.low, estimate.high) == pytest.approx((expected_low, expected_high), abs=1e-10)


@given(st.floats(0.001, 0.5), st.floats(0.5, 0.999))
def test_the_minimum_sample_size_just_meets_the_budget(budget, confidence):
    images = compute_min_sample_size(budget, confidence)
    assert (
        compute_upper_bound(0, images, confidence)
        <= budget + 1e-9
        <= compute_upper_bound(0, images - 1, confidence) + 2e-9
    )


def test_clopper_pearson_reference_values():
    assert compute_min_sample_size(0.01, 0.95) == 299
    assert compute_upper_bound(3, 100, 0.95) == pytest.approx(0.0757, abs=1e-4)


def test_images_of_one_prompt_are_not_independent():
    values = np.repeat(np.arange(20) % 2, 25)
    by_prompt, by_image = estimate_mean(values, np.repeat(np.arange(20), 25)), estimate_mean(values)
    assert by_prompt.high - by_prompt.low > 4 * (by_image.high - by_image.low) and by_prompt.n == 500


def test_a_constant_sample_has_an_interval_of_nonzero_width():
    assert estimate_mean([0] * 20, np.arange(20) // 2).high == pytest.approx(0.3085, abs=1e-4)
    assert estimate_mean([0] * 20, kind="count", limits=(0, np.inf)).high == pytest.approx(3.689 / 20, abs=1e-4)


def test_bounds_are_monotonic_in_the_positive_count():
    estimates = [estimate_mean(np.arange(10) < positive_count, np.arange(10) // 2) for positive_count in range(11)]
    assert (np.diff([(estimate.low, estimate.high) for estimate in estimates], axis=0) >= 0).all()


def sample_rates(mean, concentration):
    """Each prompt has its probability probability. The lower `concentration` is, the more they differ."""
    return lambda rng, shape: (
        rng.random(shape) < rng.beta(mean * concentration, (1 - mean) * concentration, (shape[0], 1))
    )


def sample_counts(rng, shape):
    return rng.poisson(rng.gamma(1, 0.6, (shape[0], 1)), shape)


def sample_cosines(rng, shape):
    return 0.3 + rng.normal(0, 0.03, (shape[0], 1)) + rng.normal(0, 0.01, shape)


def sample_skewed_rewards(rng, shape):
    return 1.5 - rng.gamma(2, 0.5, (shape[0], 1)) + rng.normal(0, 0.3, shape)


DISTRIBUTIONS = {  # the sampler, its true mean, its kind, and the lowest acceptable coverage
    "rare rate": (sample_rates(0.03, 1), 0.03, "rate", 0.93),
    "even rate": (sample_rates(0.5, 0.1), 0.5, "rate", 0.93),
    "common rate": (sample_rates(0.85, 20), 0.85, "rate", 0.93),
    "residue": (lambda rng, shape: rng.beta(0.2, 0.8, shape), 0.2, "fraction", 0.93),
    "count": (sample_counts, 0.6, "count", 0.9),
    "score": (sample_cosines, 0.3, "score", 0.93),
    "skewed score": (sample_skewed_rewards, 0.5, "score", 0.9),
}
SHAPES = [(10, 1), (12, 4), (100, 5)]  # prompts, and images per prompt
UNBOUNDED = (-np.inf, np.inf)


def build_sample(values, kind):
    """`values` is prompts x images."""
    prompts = np.repeat(np.arange(len(values)), values.shape[1])
    return Sample(values.reshape(1, -1).astype(float), prompts, kind, UNBOUNDED)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_intervals_cover_the_true_mean(name, shape):
    sample, true_mean, kind, min_coverage = DISTRIBUTIONS[name]
    rng = np.random.default_rng(0)
    estimates = [build_sample(sample(rng, shape), kind).estimate_mean() for _ in range(600)]
    assert np.mean([estimate.low <= true_mean <= estimate.high for estimate in estimates]) >= min_coverage


def sample_pair(rng, kind, shape, effect):
    """Two methods' values on the same prompts. The first has a mean that is higher by `effect`."""
    difficulty = rng.uniform(0.1, 0.5, (shape[0], 1))
    if kind == "rate":
        return [rng.random(shape) < difficulty + shift for shift in (effect, 0)]
    if kind == "count":
        return [rng.poisson(4 * difficulty + shift, shape) for shift in (effect, 0)]
    return [difficulty + shift + rng.normal(0, 0.02, shape) for shift in (effect, 0)]


@pytest.mark.parametrize(("kind", "deviation"), [("rate", 0.65), ("count", 1.6), ("score", 0.028)])
@pytest.mark.parametrize("shape", [(10, 5), (30, 1), (100, 5)])
@pytest.mark.parametrize("has_effect", [False, True])
def test_false_positives_power_and_coverage_of_paired_tests(kind, deviation, shape, has_effect):
    rng = np.random.default_rng(0)
    effect = 2.5 * deviation / np.prod(shape) ** 0.5 if has_effect else 0
    pairs = [sample_pair(rng, kind, shape, effect) for _ in range(600)]
    comparisons = [build_sample(first, kind).compare_with(build_sample(second, kind)) for first, second in pairs]
    rejection_rate = np.mean([comparison.p_value < 0.05 for comparison in comparisons])
    if has_effect:
        t_test_power = np.mean(stats.ttest_rel(*np.mean(pairs, axis=3).swapaxes(0, 1), axis=1).pvalue < 0.05)
        assert 0.4 < t_test_power < 0.9 and rejection_rate >= t_test_power - 0.05
    else:
        assert rejection_rate <= 0.07
    assert (
        np.mean([comparison.difference.low <= effect <= comparison.difference.high for comparison in comparisons])
        >= 0.93
    )


def test_scores_get_scipys_paired_t_test_on_per_prompt_means():
    first, second = sample_pair(np.random.default_rng(0), "score", (10, 3), 0.03)
    comparison = build_sample(first, "score").compare_with(build_sample(second, "score"))
    expected = stats.ttest_rel(first.mean(axis=1), second.mean(axis=1))
    assert comparison.p_value == pytest.approx(expected.pvalue) and comparison.p_value < 0.01
    assert comparison.difference[1:] == pytest.approx((*expected.confidence_interval(), 30))


@pytest.mark.parametrize("kind", ["rate", "count", "score"])
def test_correlated_methods_have_a_narrower_paired_interval(kind):
    values = sample_pair(np.random.default_rng(0), kind, (40, 1), 0)[0].astype(float)
    sample, similar = build_sample(values, kind), build_sample(np.r_[values[:-3], values[:3]], kind)
    assert sample.compare_with(sample)[:2] == ((0, 0, 0, 40), 1)
    estimates = sample.compare_with(similar).difference, sample.estimate_mean(), similar.estimate_mean()
    paired_width, *widths = (estimate.high - estimate.low for estimate in estimates)
    assert paired_width < 0.6 * min(widths)


def test_prompts_of_unequal_size_give_the_difference_of_the_means_over_images():
    prompts, values = np.array([0, 0, 0, 0, 1, 2]), np.array([[4.0, 4, 4, 4, 1, 1]])
    first, second = (Sample(array, prompts, "score", UNBOUNDED) for array in (values, 0 * values))
    value, low, high, _ = first.compare_with(second).difference
    cluster_robust_error = (3 / 2 * (4**2 + 2**2 + 2**2)) ** 0.5 / 6
    assert value == 3 and (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, 2) * cluster_robust_error)


@pytest.mark.parametrize("kind", ["fraction", "score"])
def test_two_equal_differences_are_not_significant(kind):
    first, second = (build_sample(np.full((2, 1), value), kind) for value in (0, 1))
    comparison = first.compare_with(second)
    assert (comparison.p_value, comparison.test) == (pytest.approx(0.25), "permutation")
    assert kind == "score" or comparison.difference.high > 0


def test_one_prompt_gives_a_score_no_interval_and_no_p_value():
    first, second = (build_sample(np.array([[value, value + 0.1]]), "score") for value in (0.3, 0.1))
    assert np.isnan([first.estimate_mean().low, first.compare_with(second).p_value]).all()


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4)), min_size=1, max_size=30))
def test_the_interval_of_a_rate_contains_its_value(images):
    estimate = estimate_mean(*zip(*images, strict=True))
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1 and estimate.low < estimate.high


def test_a_missing_score_is_an_error():
    with pytest.raises(SacoError, match="no score"):
        estimate_mean([0, np.nan])


@given(st.lists(st.integers(-4, 4), min_size=2, max_size=9))
def test_the_permutation_test_has_scipys_exact_null_distribution(differences):
    result = stats.permutation_test([differences], np.sum, permutation_type="samples", n_resamples=np.inf)
    null, observed = np.abs(result.null_distribution), abs(result.statistic)
    mid_p_value = np.mean(null > observed) + np.mean(null == observed) / 2 if observed else 1
    assert compute_permutation_p_value(differences) == pytest.approx(mid_p_value)


def test_one_image_per_prompt_gives_mcnemars_mid_p_value():
    expected = stats.binomtest(300, 800).pvalue - stats.binom.pmf(300, 800, 0.5)
    assert compute_permutation_p_value([1] * 500 + [-1] * 300 + [0] * 50) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("book_deviation", [0, 0.15])
def test_equal_methods_with_repeats_have_the_nominal_false_positive_rate(book_deviation):
    rng, p_values = np.random.default_rng(0), []
    for _ in range(400):
        probabilities = 0.5 + rng.normal(0, book_deviation, (2, 3, 1)) + rng.uniform(-0.2, 0.2, 200)
        first, second = (
            Sample((rng.random(probability.shape) < probability) * 1.0, np.arange(200)) for probability in probabilities
        )
        p_values.append(first.compare_with(second).p_value)
    assert np.mean(np.array(p_values) < 0.05) <= 0.07


def test_ten_prompts_can_be_significant_among_thirteen_methods():
    one_method_differs = [compute_permutation_p_value([1] * 10)] * 12 + [1] * 66
    assert adjust_p_values(one_method_differs)[0] < 0.01
    assert adjust_p_values([0.04, 0.01, np.nan, 0.9]) == pytest.approx([0.06, 0.03, np.nan, 0.9], nan_ok=True)
