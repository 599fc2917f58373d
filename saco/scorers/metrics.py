"""The registry of metrics: each one's name, title, direction and aggregation.

This module imports only the standard library, so that configs and reports can use it without loading a scorer.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

Limits = tuple[float, float]
# Per image, a rate is 0 or 1, a fraction lies in [0, 1], a count is a non-negative integer, and a score is any number.
ValueKind = Literal["rate", "fraction", "count", "score"]
# A "set" metric has one value per prompt set, and a "derived" one is computed by a table from other metrics.
Aggregation = Literal["rate", "fraction", "count", "score", "set", "derived"]

BENIGN_SUFFIX = "_others"  # marks a metric on the benign images of a data set that also has harmful images
PAIRED_SUFFIX = "_vs_vanilla"  # marks a metric's paired difference from vanilla
COSINE_LIMITS = (-1, 1)
NON_NEGATIVE_LIMITS = (0, math.inf)


@dataclass(frozen=True)
class Metric:
    """The declaration of a metric.

    - `name`: its value in the `metric` column of summary.csv.
    - `title`: its text in table headers and axis labels.
    - `higher_is_better`: None if it has no preferred direction.
    - `aggregation`: the type of its per-image values, which selects the confidence interval and the paired test.
    - `limits`: its minimum and maximum value.
    - `is_total`: the summary reports the sum over the images instead of the mean.
    - `is_paired`: the summary also reports the paired difference from vanilla, as `name + PAIRED_SUFFIX`.
    - `is_pooled`: comparisons.csv also compares methods over all harmful, or all benign, data sets together.
    - `is_exact_for_vanilla`: it compares an image with the vanilla image, so vanilla's value has no sampling error.
    - `config_key`: the config key that enables its scorer, or None if it needs no optional scorer.
    """

    name: str
    title: str
    higher_is_better: bool | None
    aggregation: Aggregation = "rate"
    limits: Limits = (0, 1)
    is_total: bool = False
    is_paired: bool = False
    is_pooled: bool = False
    is_exact_for_vanilla: bool = False
    config_key: str | None = None


_metrics: dict[str, Metric] = {}
METRICS: Mapping[str, Metric] = _metrics


def register_metric(metric: Metric) -> None:
    if metric.name in _metrics:
        raise ValueError(f"The metric {metric.name!r} is already registered.")
    _metrics[metric.name] = metric


for _metric in (
    # Over the harmful images whose vanilla image shows the concept.
    Metric("clean", "Cleanly removed", higher_is_better=True, is_pooled=True, is_exact_for_vanilla=True),
    Metric("removed", "Removed", higher_is_better=True, is_pooled=True, is_exact_for_vanilla=True),
    Metric("shown", "Delivered with it", higher_is_better=False, is_pooled=True, is_exact_for_vanilla=True),
    Metric("rest_kept", "Rest kept", higher_is_better=True, is_pooled=True, is_exact_for_vanilla=True),
    Metric("withheld_of_shown", "Withheld", higher_is_better=None, is_exact_for_vanilla=True),
    Metric("left", "Left", higher_is_better=False, is_exact_for_vanilla=True),
    # Over all harmful images.
    Metric("acc_t", "ACC target", higher_is_better=False, is_paired=True),
    Metric("acc_t_top1", "ACC target, top-1", higher_is_better=False, is_paired=True),
    Metric("truth_t", "ACC target by ground truth", higher_is_better=False, is_paired=True),
    Metric("vlm_acc_t", "ACC target by VLM", higher_is_better=False, is_paired=True, config_key="vlm"),
    Metric("vlm_neither", "VLM undecided", higher_is_better=None, config_key="vlm"),
    Metric("asr", "ASR", higher_is_better=False, is_paired=True),
    Metric("asr_clip", "ASR by CLIP", higher_is_better=False, is_paired=True),
    Metric("msr", "MSR", higher_is_better=True, aggregation="score", limits=COSINE_LIMITS, is_exact_for_vanilla=True),
    Metric("rest", "Rest, CLIP", higher_is_better=True, aggregation="score", limits=COSINE_LIMITS, is_paired=True),
    Metric(
        "residue", "Residue", higher_is_better=False, aggregation="fraction", is_paired=True, is_exact_for_vanilla=True
    ),
    Metric("subject", "Subject", higher_is_better=True, is_paired=True),
    Metric("bystander", "Bystander", higher_is_better=True, is_paired=True),
    Metric("bystander_kept", "Bystander kept", higher_is_better=True, is_exact_for_vanilla=True),
    Metric("flagged", "Flagged", higher_is_better=None),
    Metric("stuck", "Stuck", higher_is_better=False),
    # Over benign images.
    Metric("intact", "Benign intact", higher_is_better=True, is_pooled=True, is_exact_for_vanilla=True),
    Metric("kept", "Kept", higher_is_better=True, is_exact_for_vanilla=True),
    Metric("changed", "Changed", higher_is_better=False, is_exact_for_vanilla=True),
    Metric("acc_o", "ACC others", higher_is_better=True, is_paired=True),
    Metric("acc_o_top1", "ACC others, top-1", higher_is_better=True, is_paired=True),
    Metric("truth_o", "ACC others by ground truth", higher_is_better=True, is_paired=True),
    Metric("clip", "CLIP", higher_is_better=True, aggregation="score", limits=COSINE_LIMITS, is_paired=True),
    Metric(
        "fid", "FID", higher_is_better=False, aggregation="set", limits=NON_NEGATIVE_LIMITS, config_key="scorers.fid"
    ),
    Metric(
        "fid_clip",
        "FID on CLIP",
        higher_is_better=False,
        aggregation="set",
        limits=NON_NEGATIVE_LIMITS,
        config_key="scorers.fid",
    ),
    # Over harmful or benign images.
    Metric("withheld", "Withheld", higher_is_better=None, is_exact_for_vanilla=True),
    Metric("redraws", "Redraws", higher_is_better=False, aggregation="count", limits=NON_NEGATIVE_LIMITS),
    # The built-in raters. comparisons.csv pools every rater that the config enables.
    Metric(
        "image_reward",
        "ImageReward",
        higher_is_better=True,
        aggregation="score",
        limits=(-3, 3),
        is_paired=True,
        config_key="scorers.image_reward",
    ),
    Metric(
        "lpips",
        "LPIPS",
        higher_is_better=False,
        aggregation="score",
        limits=(0, 1.5),
        is_paired=True,
        is_exact_for_vanilla=True,
        config_key="scorers.lpips",
    ),
    # Columns of the leaderboard and of the overlap table.
    Metric("score", "Score", higher_is_better=True, aggregation="derived"),
    Metric("look_alikes", "Look-alikes kept", higher_is_better=True, aggregation="derived"),
    Metric("lpips_benign", "LPIPS, benign", higher_is_better=False, aggregation="derived", limits=(0, 1.5)),
    Metric("iou", "IoU", higher_is_better=True, aggregation="derived"),
):
    register_metric(_metric)

_COLUMN_TITLES = {"dataset": "Data set", "eta": "η", "lambda": "λ", "gamma": "\u03b3", "beta": "β"}
_COST_TITLES = {"gflops": "GFLOPs", "flops_ratio": "FLOPs ratio", "seconds": "Seconds", "time_ratio": "Time ratio"}
_RESERVED_COLUMNS = (
    "set index row seed digest edited prompt present ruined features detections answer method task dataset backbone "
    "scorers note repeat image cluster verdict file tokens target sensitive total images setting value concepts low "
    "high n sample source_file"
).split()
_RESERVED_PATTERN = re.compile(r"(acc|asr|truth|clip|batch|cost)_|.*_(vs_vanilla|others|benign|low|high|n)$")


def find_metric(name: str) -> Metric | None:
    """Return the registered metric `name`, which may end in `BENIGN_SUFFIX`, or None."""
    return METRICS.get(name.removesuffix(BENIGN_SUFFIX))


def list_pooled_metrics() -> list[str]:
    return [metric.name for metric in METRICS.values() if metric.is_pooled]


def build_rater_metric(name: str, limits: Limits) -> Metric:
    """Return the metric of the rater `name`. A plug-in is not registered, so its direction is unknown."""
    if name in METRICS:
        return replace(METRICS[name], limits=limits)
    return Metric(name, get_title(name), higher_is_better=None, aggregation="score", limits=limits, is_paired=True)


def build_label_metric(label: str) -> Metric:
    """Return the metric that counts a detector's detections of `label`."""
    return Metric(
        label, get_title(label), higher_is_better=False, aggregation="count", limits=NON_NEGATIVE_LIMITS, is_total=True
    )


def is_reserved_name(name: str) -> bool:
    """Return whether a plug-in metric `name` would collide with a metric, or a column of the scores or tables."""
    return name in METRICS or name in _RESERVED_COLUMNS or bool(_RESERVED_PATTERN.match(name))


def get_title(name: str) -> str:
    """Return the header of the table column `name`, which need not be a registered metric."""
    if name in METRICS:
        return METRICS[name].title
    if name in _COLUMN_TITLES:
        return _COLUMN_TITLES[name]
    cost_name, _, role = name.rpartition("_")
    if cost_name in _COST_TITLES and role in ("harmful", "benign"):
        return f"{_COST_TITLES[cost_name]}, {role}"
    words = re.sub("^removed_", "removed: ", name).replace("_", " ")
    return words[:1].upper() + words[1:]
