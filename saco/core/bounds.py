"""Exact binomial confidence bounds, such as on a false positive rate."""

import math

BISECTION_STEP_COUNT = 40


def compute_min_sample_size(max_rate: float, confidence: float) -> int:
    """Return the smallest sample size for which observing no event bounds the rate by `max_rate`."""
    return math.ceil(math.log(1 - confidence) / math.log(1 - max_rate))


def _compute_binomial_cdf(event_count: int, sample_size: int, rate: float) -> float:
    def compute_probability(k: int) -> float:
        log_coefficient = math.lgamma(sample_size + 1) - math.lgamma(k + 1) - math.lgamma(sample_size - k + 1)
        return math.exp(log_coefficient + k * math.log(rate) + (sample_size - k) * math.log1p(-rate))

    return sum(compute_probability(k) for k in range(event_count + 1))


def compute_upper_bound(event_count: int, sample_size: int, confidence: float) -> float:
    """Return the one-sided Clopper-Pearson upper bound on a rate, given `event_count` events in `sample_size`."""
    if event_count >= sample_size:
        return 1.0
    low, high = 0.0, 1.0
    for _ in range(BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        if _compute_binomial_cdf(event_count, sample_size, middle) > 1 - confidence:
            low = middle
        else:
            high = middle
    return high
