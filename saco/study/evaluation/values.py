"""The values table, with one row per method, repeat, metric and image; and the estimates computed from it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from saco.core.errors import SacoError
from saco.scorers.metrics import BENIGN_SUFFIX, find_metric
from saco.scorers.statistics import Estimate, Sample
from saco.study.config.sections import VANILLA
from saco.study.evaluation import score_files
from saco.study.evaluation.measures import Measures

MeasuresByRun = Mapping[tuple[str, int], Measures]  # by method and repeat


def build_values(task: str, measures_by_run: MeasuresByRun, clusters: pd.Series) -> pd.DataFrame:
    """Return the values table of `task`. `clusters` has the cluster of each image, indexed by (set, index).

    The `image` hashes are specific to the task. The `cluster` hashes are not, since tasks may share prompts.
    """
    image_hashes = pd.util.hash_pandas_object(clusters.index.to_frame().assign(task=task), index=False).to_numpy()
    cluster_hashes = pd.util.hash_pandas_object(clusters, index=False).to_numpy()
    descriptions, image_indices, values = [], [], []
    for (method, repeat), measures in measures_by_run.items():
        for key, measure in measures.items():
            descriptions.append(
                {
                    "task": task,
                    "method": method,
                    "repeat": repeat,
                    "dataset": key.dataset,
                    "metric": key.metric_name,
                    "target": key.is_target,
                    "kind": measure.metric.aggregation,
                    "floor": float(measure.metric.limits[0]),
                    "ceiling": float(measure.metric.limits[1]),
                }
            )
            image_indices.append(clusters.index.get_indexer(measure.values.index))
            values.append(measure.values.to_numpy(float))
    measure_indices = np.repeat(range(len(descriptions)), [len(measure_values) for measure_values in values])
    table = pd.DataFrame(descriptions).take(measure_indices).reset_index(drop=True)
    row_images = np.concatenate(image_indices)
    return table.assign(
        image=image_hashes[row_images], cluster=cluster_hashes[row_images], value=np.concatenate(values)
    )


def read_values(paths: Sequence[Path]) -> pd.DataFrame:
    """Return the concatenated values tables at `paths`, with the columns that `build_values` writes."""
    values = score_files.load_scores(paths)
    if len(values) and ("kind" not in values or values.kind.isna().any()):
        raise SacoError(
            f"The summaries in {paths[0].parent} have the statistics of an earlier version. "
            "To recompute them from the stored scores, add: --forcerun summarise"
        )
    return values


def build_samples(values: pd.DataFrame) -> dict[str, Sample]:
    """Convert the rows of one metric to a sample per method. All have the same images, so any two can be compared."""
    image_indices, images = pd.factorize(values.image)
    prompt_indices = np.empty(len(images), np.int64)
    prompt_indices[image_indices] = pd.factorize(values.cluster)[0]
    method_indices, methods = pd.factorize(values.method)
    repeats = values["repeat"].to_numpy()
    image_values = values.value.to_numpy()
    samples = {}
    for method_index, method in enumerate(methods):
        is_method = method_indices == method_index
        repeat_count = repeats.max() + 1 if repeats[is_method].any() else 1
        table = np.full((repeat_count, len(images)), np.nan)
        table[repeats[is_method], image_indices[is_method]] = image_values[is_method]
        limits = values.floor.iloc[0], values.ceiling.iloc[0]
        samples[method] = Sample(table, prompt_indices, values.kind.iloc[0], limits)
    return samples


def compute_estimate(sample: Sample, method: str, metric_name: str) -> Estimate:
    """Return the mean of `sample` with its interval, which has zero width where vanilla is compared with itself."""
    estimate = sample.estimate_mean()
    metric = find_metric(metric_name)
    is_self_comparison = method == VANILLA and metric is not None and metric.is_exact_for_vanilla
    if is_self_comparison and np.isclose(estimate.value, round(estimate.value)):
        return estimate._replace(low=estimate.value, high=estimate.value)
    return estimate


def compute_estimates(values: pd.DataFrame, metric: str) -> dict[str, Estimate]:
    """Return each method's estimate of `metric`, pooled over all rows of `values` that have it."""
    samples = build_samples(values[values.metric.isin([metric, metric + BENIGN_SUFFIX])])
    return {method: compute_estimate(sample, method, metric) for method, sample in samples.items()}
