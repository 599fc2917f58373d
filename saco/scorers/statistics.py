"""Means with 95% intervals, and paired tests. The sampling unit is the prompt, since its images are correlated."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import scipy  # scipy.special has the distributions of scipy.stats, without their 0.1 to 1 ms of overhead per call
from numpy.typing import ArrayLike, NDArray

from saco.core.errors import SacoError
from saco.scorers.metrics import Limits, ValueKind

Floats = NDArray[np.float64]
TestName = Literal["t", "permutation"]
TAIL = 0.025  # the probability in each tail of an interval


class Estimate(NamedTuple):
    """A mean over `n` images, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float
    n: int

    def scale_by(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.low * factor, self.high * factor, self.n)


class Comparison(NamedTuple):
    difference: Estimate
    p_value: float  # two-sided; NaN for a t-test on one prompt
    test: TestName
    prompt_count: int


@dataclass(frozen=True)
class _PromptValues:
    """A repeats x images array, aggregated by prompt."""

    mean: float  # over images
    sizes: NDArray[np.intp]  # images per prompt
    means: Floats  # per prompt
    sums: Floats  # per prompt, over images and repeats
    repeat_means: Floats

    @classmethod
    def aggregate(cls, values: Floats, prompts: NDArray[np.int64]) -> "_PromptValues":
        is_present = ~np.isnan(values)
        present_values, repeat_counts = np.where(is_present, values, 0), is_present.sum(axis=0)
        has_image = repeat_counts > 0
        image_sums, image_prompts = present_values.sum(axis=0)[has_image], prompts[has_image]
        image_values = image_sums / repeat_counts[has_image]
        sizes = np.bincount(image_prompts)
        has_prompt = sizes > 0
        image_counts = is_present.sum(axis=1)
        has_repeat = image_counts > 0
        return cls(
            mean=float(image_values.mean()),
            sizes=sizes[has_prompt],
            means=np.bincount(image_prompts, image_values)[has_prompt] / sizes[has_prompt],
            sums=np.bincount(image_prompts, image_sums)[has_prompt].astype(float),
            repeat_means=present_values.sum(axis=1)[has_repeat] / image_counts[has_repeat],
        )

    @property
    def weighted_means(self) -> Floats:
        """Values whose t-test is the cluster-robust test of `mean`. For prompts of equal size they are `means`."""
        return self.mean + (self.means - self.mean) * self.sizes / self.sizes.mean()

    @property
    def varies_by_repeat(self) -> bool:
        return len(self.repeat_means) > 1 and not _is_constant(self.repeat_means)

    def build_estimate(self, interval: Limits, limits: Limits) -> Estimate:
        """Add the t interval of the repeats' means to `interval` in quadrature, and clip the result to `limits`."""
        margin = 0.0
        if self.varies_by_repeat:
            (_, repeats_high), _ = _run_t_test(self.repeat_means)
            margin = repeats_high - self.repeat_means.mean()
        if math.isnan(interval[0]) or math.isnan(interval[1]):
            return Estimate(self.mean, math.nan, math.nan, int(self.sizes.sum()))
        low = self.mean - math.hypot(max(self.mean - interval[0], 0), margin)
        high = self.mean + math.hypot(max(interval[1] - self.mean, 0), margin)
        low, high = max(low, min(limits[0], self.mean)), min(high, max(limits[1], self.mean))
        return Estimate(self.mean, float(low), float(high), int(self.sizes.sum()))


def _is_constant(values: Floats) -> bool:
    return bool(np.ptp(values) <= 1e-12 * np.abs(values).max())


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    return float(scipy.special.stdtrit(degrees_of_freedom, 1 - TAIL))


def _run_t_test(values: Floats) -> tuple[Limits, float]:
    """Return the interval of the mean, and the p-value for a mean of 0. Each is NaN where it is undefined."""
    mean = float(values.mean())
    if len(values) < 2:
        return (math.nan, math.nan), math.nan
    if _is_constant(values):
        return (mean, mean), math.nan
    standard_error, degrees = float(values.std(ddof=1)) / math.sqrt(len(values)), len(values) - 1
    margin = _compute_t_quantile(degrees) * standard_error
    return (mean - margin, mean + margin), float(2 * scipy.special.stdtr(degrees, -abs(mean) / standard_error))


def _compute_upper_binomial_bound(means: Floats, sizes: NDArray[np.intp]) -> float:
    """Clopper and Pearson's bound, extended to `means` in [0, 1] as Gaffke did: a beta with matching moments."""
    weights = sizes / sizes.sum()
    prompt_count = 1 / (weights @ weights)  # lower than len(sizes) if the sizes differ
    # The bound adds one pseudo-observation of 1.
    values = np.append(means, 1)
    weights = np.append(weights * prompt_count, 1) / (prompt_count + 1)
    mean = weights @ values
    variance = weights @ (values - mean) ** 2 / (prompt_count + 2)
    if variance < 1e-18:
        return 1.0
    concentration = mean * (1 - mean) / variance - 1
    return float(scipy.special.betainccinv(mean * concentration, (1 - mean) * concentration, TAIL))


def _compute_count_interval(values: _PromptValues) -> Limits:
    """The t interval, widened to the exact Poisson interval, which holds for few or no events."""
    image_count = values.sizes.sum()
    total = values.mean * image_count
    poisson_low = scipy.special.gammaincinv(total, TAIL) / image_count if total else 0.0
    poisson_high = scipy.special.gammainccinv(total + 1, TAIL) / image_count
    (low, high), _ = _run_t_test(values.weighted_means)
    return min(low, poisson_low), max(high, poisson_high)


def _compute_adjusted_interval(differences: Floats) -> Limits:
    """Agresti and Min's interval: the t interval after adding half a prompt at each of -1 and 1, and one at 0."""
    if not differences.any() and len(differences) > 1:
        return 0.0, 0.0
    prompt_count = len(differences) + 2
    mean = differences.sum() / prompt_count
    variance = (differences @ differences + 1) / prompt_count - mean**2
    margin = _compute_t_quantile(prompt_count - 1) * math.sqrt(variance / prompt_count)
    return mean - margin, mean + margin


@lru_cache(maxsize=1024)
def _compute_sign_probabilities(count: int) -> Floats:
    """Return the probability of each number of positive signs among `count` random ones."""
    return scipy.stats.binom.pmf(np.arange(count + 1), count, 0.5)


def compute_permutation_p_value(differences: ArrayLike) -> float:
    """The two-sided mid-p value of the paired permutation test, for integer `differences`.

    The null distribution of their sum under random signs is a convolution of binomials, so it is exact for any
    sample size. For differences of -1, 0 and 1 this is McNemar's test.
    """
    differences = np.rint(differences).astype(int)
    if not differences.sum():
        return 1.0
    null_distribution = np.ones(1)  # of the sum of the positive differences
    for magnitude, count in Counter(np.abs(differences[differences != 0]).tolist()).items():
        binomial = np.zeros(magnitude * count + 1)
        binomial[::magnitude] = _compute_sign_probabilities(count)
        null_distribution = np.convolve(null_distribution, binomial)
    observed = min(differences[differences > 0].sum(), -differences[differences < 0].sum())
    return float(2 * null_distribution[:observed].sum() + null_distribution[observed])


def _compute_repeats_p_value(values: _PromptValues) -> float:
    """Welch's test, with the prompts and the repeats as two sources of variance."""
    prompts, repeats = values.weighted_means, values.repeat_means
    if len(prompts) < 2:
        return math.nan
    result = scipy.stats.ttest_ind_from_stats(
        mean1=values.mean,
        std1=prompts.std(ddof=1),
        nobs1=len(prompts),
        mean2=0,
        std2=repeats.std(ddof=1),
        nobs2=len(repeats),
        equal_var=False,
    )
    return float(result.pvalue)


@dataclass(frozen=True)
class Sample:
    """One metric under one method. `values` is repeats x images, NaN where the metric does not apply.

    `prompts` has each image's prompt index. No value can lie outside `limits`.
    """

    values: Floats
    prompts: NDArray[np.int64]
    kind: ValueKind = "rate"
    limits: Limits = (0, 1)

    def estimate_mean(self) -> Estimate:
        values = _PromptValues.aggregate(self.values, self.prompts)
        if self.kind == "score":
            interval, _ = _run_t_test(values.weighted_means)
        elif self.kind == "count":
            interval = _compute_count_interval(values)
        else:
            low = 1 - _compute_upper_binomial_bound(1 - values.means, values.sizes)
            interval = low, _compute_upper_binomial_bound(values.means, values.sizes)
        return values.build_estimate(interval, self.limits)

    def _test_difference(self, values: _PromptValues) -> tuple[Limits, float, TestName]:
        differences = values.weighted_means
        if self.kind in ("rate", "count"):
            return _compute_adjusted_interval(differences), compute_permutation_p_value(values.sums), "permutation"
        interval, p_value = _run_t_test(differences)
        if self.kind == "fraction":
            interval = _compute_adjusted_interval(differences)
        if len(differences) > 1 and _is_constant(differences):  # the t statistic is undefined
            return interval, compute_permutation_p_value(np.sign(differences)), "permutation"
        return interval, p_value, "t"

    def compare_with(self, other: "Sample") -> Comparison | None:
        """This sample minus `other`, paired by image and by repeat. None if no image has both values."""
        differences = self.values - other.values
        if np.isnan(differences).all():
            return None
        values = _PromptValues.aggregate(differences, self.prompts)
        interval, p_value, test = self._test_difference(values)
        if values.varies_by_repeat:
            p_value = float(np.maximum(p_value, _compute_repeats_p_value(values)))
        span = self.limits[1] - self.limits[0]
        difference = values.build_estimate(interval, (-span, span))
        return Comparison(difference, p_value, test, len(values.sizes))


def estimate_mean(
    values: ArrayLike, prompts: ArrayLike | None = None, kind: ValueKind = "rate", limits: Limits = (0, 1)
) -> Estimate:
    """The mean of per-image `values`. Without `prompts`, each image is an independent sample."""
    values = np.asarray(values, float)
    if not len(values) or not np.isfinite(values).all():
        raise SacoError("An image has no score, so the mean of its set cannot be estimated.")
    prompt_indices = np.arange(len(values)) if prompts is None else np.unique(prompts, return_inverse=True)[1]
    return Sample(values[None], prompt_indices, kind, limits).estimate_mean()


def adjust_p_values(p_values: ArrayLike) -> Floats:
    """Benjamini and Hochberg's adjustment. A NaN stays, and does not count as a test."""
    adjusted = np.array(p_values, float)
    is_tested = ~np.isnan(adjusted)
    if is_tested.any():
        adjusted[is_tested] = scipy.stats.false_discovery_control(adjusted[is_tested])
    return adjusted
