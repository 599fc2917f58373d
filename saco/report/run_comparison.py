"""Compares the metrics of two runs, with a paired test wherever both measured the same prompts and seeds."""

import pandas as pd

from saco.scorers.metrics import find_metric
from saco.scorers.statistics import adjust_p_values
from saco.study.config.sections import ALL_BENIGN, ALL_HARMFUL
from saco.study.evaluation.values import build_samples

KEY_COLUMNS = ["task", "method", "dataset", "metric"]
TEST_COLUMNS = ["low", "high", "p_unadjusted"]
RunTables = tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]  # the summary, the values table and the image list


def _find_unpaired_datasets(images: pd.DataFrame, other_images: pd.DataFrame) -> set[tuple[str, str]]:
    """Return each task and data set in which an image has another prompt or seed in the other run."""
    keys = ["task", "dataset", "set", "index"]
    first, second = (frame.drop_duplicates(keys)[[*keys, "prompt", "seed"]] for frame in (images, other_images))
    pairs = first.merge(second, on=keys)
    differs = (pairs.prompt_x != pairs.prompt_y) | (pairs.seed_x.fillna(-1) != pairs.seed_y.fillna(-1))
    unpaired = set(zip(pairs.task[differs], pairs.dataset[differs], strict=True))
    return unpaired | {(task, pooled) for task, _ in unpaired for pooled in (ALL_BENIGN, ALL_HARMFUL)}


def _test_difference(values: pd.DataFrame, other_values: pd.DataFrame) -> list[float] | None:
    """Return `TEST_COLUMNS` for one metric, or None unless both runs have it on the same images."""
    if set(zip(values.image, values.cluster, strict=True)) != set(
        zip(other_values.image, other_values.cluster, strict=True)
    ):
        return None
    if (
        values["repeat"].any()
        and other_values["repeat"].any()
        and values["repeat"].max() != other_values["repeat"].max()
    ):
        return None
    samples = build_samples(pd.concat([values.assign(method="first"), other_values.assign(method="second")]))
    comparison = samples["first"].compare_with(samples["second"])
    if comparison is None:
        return None
    difference, metric = comparison.difference, find_metric(values.metric.iloc[0])
    if metric and metric.is_total:
        difference = difference.scale_by(difference.n)
    return [difference.low, difference.high, comparison.p_value]


def compare_runs(run: RunTables, other_run: RunTables) -> pd.DataFrame:
    (summary, values, images), (other_summary, other_values, other_images) = run, other_run
    other_columns = other_summary[[*KEY_COLUMNS, "value"]].rename(columns={"value": "other_value"})
    table = summary[[*KEY_COLUMNS, "value"]].merge(other_columns, on=KEY_COLUMNS)
    table["difference"] = table.value - table.other_value

    unpaired_datasets = _find_unpaired_datasets(images, other_images)
    other_groups = dict(iter(other_values.groupby(KEY_COLUMNS)))
    tests = []
    for key, rows in values.groupby(KEY_COLUMNS):
        task, _, dataset, _ = key
        is_paired = key in other_groups and (task, dataset) not in unpaired_datasets
        if is_paired and (result := _test_difference(rows, other_groups[key])):
            tests.append([*key, *result])
    test_table = pd.DataFrame(tests, columns=[*KEY_COLUMNS, *TEST_COLUMNS]).astype(dict.fromkeys(TEST_COLUMNS, float))
    test_table["p"] = pd.Series(adjust_p_values(list(test_table.p_unadjusted)), dtype=float)
    return table.merge(test_table, how="left", on=KEY_COLUMNS)
