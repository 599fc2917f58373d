"""The summarise stage: a task's per-image scores to metric estimates with confidence intervals."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from saco.core import stored
from saco.core.batches import batched
from saco.core.errors import SacoError
from saco.core.files import write_atomically
from saco.core.names import normalize_name
from saco.scorers.fid import compute_frechet_distance
from saco.scorers.metrics import PAIRED_SUFFIX, build_rater_metric
from saco.study.config.sections import VANILLA
from saco.study.evaluation import score_files
from saco.study.evaluation.image_lists import build_image_list, save_image_list
from saco.study.evaluation.measures import Criteria, MeasureKey, compute_measures, get_required_scores
from saco.study.evaluation.values import MeasuresByRun, build_samples, build_values, compute_estimate
from saco.study.planning.jobs import SummaryJob
from saco.study.planning.prompt_sets import PromptSet
from saco.study.stages.prompts import read_image_rows

TEXT_COLUMNS = ["backbone", "task", "method", "dataset", "metric"]
COLUMNS = [*TEXT_COLUMNS, "value", "low", "high", "n"]
FID_BATCH_SIZE = 500  # constant, so that floating-point rounding does not depend on the shard size


class _SummaryRow(NamedTuple):
    method: str
    dataset: str
    metric: str
    value: float
    low: float | None
    high: float | None
    n: int


def _read_planned_set(prompt_set: PromptSet, path: Path, concepts: set[str], limit: int | None) -> pd.DataFrame:
    """Return each image's prompt, seed and cluster. Images of one cluster do not count as independent."""
    rows = read_image_rows(path)[: limit and prompt_set.get_limited_size(limit)]
    frame = pd.DataFrame(rows).reindex(columns=["prompt", "seed", "sample", "thing", "bystander", "shows"])
    frame["seed"] = pd.array([row["seed"] for row in rows], "Int64")  # a file's image may have none
    frame["sample"] = frame["sample"].fillna(0).astype(int)
    frame["set"] = prompt_set.name
    frame["index"] = frame.index
    frame["cluster"] = frame.prompt.map(lambda text: " ".join(text.casefold().split()))
    # A set with one fixed prompt per object is a sample of seeds. Any other set is a sample of prompts.
    source = prompt_set.spec.data_source
    is_per_object = source.per_object or source.lists_images or prompt_set.classes is not None
    if is_per_object and frame.cluster.nunique() <= max(frame.thing.nunique(), 1):
        frame["cluster"] += "\n" + frame.seed.map(str) + "\n" + frame["sample"].astype(str)
    frame["rest_is_banned"] = frame.bystander.isin(concepts)
    # A benign caption that lists one of the task's concepts among its objects is not benign for this task.
    is_included = frame.shows.map(lambda objects: not isinstance(objects, list) or concepts.isdisjoint(objects))
    return frame[is_included].drop(columns=["thing", "bystander", "shows"])


def _read_planned_images(job: SummaryJob) -> pd.DataFrame:
    concepts = {normalize_name(concept) for concept in job.concepts}
    frames = [
        _read_planned_set(prompt_set, path, concepts, job.limit)
        for prompt_set, path in zip(job.sets, job.prompts, strict=True)
    ]
    return pd.concat(frames).set_index(["set", "index"])


def _load_run_scores(
    score_paths: Sequence[Path], answers_path: Path | None, planned: pd.DataFrame, method: str
) -> pd.DataFrame:
    """Return one repeat's scores, joined with the rows of `planned` and in their order."""
    scores = score_files.load_scores(score_paths, features=False)
    images = scores.set_index(["set", "index"])
    if images.index.has_duplicates or not planned.index.isin(images.index).all():
        raise SacoError(f"The scores of {method} do not have each planned image exactly once. Is a shard missing?")
    images = images.loc[planned.index].assign(**planned.drop(columns="cluster"))
    if "bystander" in images:
        images["bystander"] = images.bystander.mask(images.rest_is_banned)
    if answers_path:
        images["answer"] = score_files.load_scores([answers_path]).set_index(["set", "index"]).answer
    images.attrs = scores.attrs
    return images


def _read_features(score_paths: Sequence[Path], set_name: str) -> Iterator[NDArray[np.float32]]:
    """Yield the FID features of each delivered image of the set. One shard is in memory at a time."""
    for path in score_paths:
        shard = score_files.load_scores([path])
        if len(shard):
            yield from get_required_scores(shard[shard.set == set_name].set_index(["set", "index"]), "features")


def _compute_fid_rows(job: SummaryJob, scores_by_run: dict[tuple[str, int], pd.DataFrame]) -> Iterator[_SummaryRow]:
    metric_name = "fid_clip" if job.scorers.fid == "clip" else "fid"
    for prompt_set in job.sets:
        set_name, methods = prompt_set.name, list(job.runs)
        if set_name in job.references:
            reference_features = stored.read_container(job.references[set_name], "FID reference")[1]["features"]
        elif set_name in job.baseline_fid_sets:
            reference_features = np.stack(list(_read_features(job.runs[VANILLA].scores[0], set_name)))
            methods.remove(VANILLA)
        else:
            continue
        for method in methods:
            delivered_count = (~scores_by_run[method, 0].loc[[set_name]].withheld).sum()
            if delivered_count > 1 and len(reference_features) > 1:  # a covariance requires two images
                batches = map(np.stack, batched(_read_features(job.runs[method].scores[0], set_name), FID_BATCH_SIZE))
                fid = compute_frechet_distance(batches, [reference_features])
                yield _SummaryRow(method, prompt_set.dataset, metric_name, fid, None, None, delivered_count)


def _compute_estimate_rows(values: pd.DataFrame, measures_by_run: MeasuresByRun) -> Iterator[_SummaryRow]:
    """Yield each method's estimate of each metric, followed by its difference from vanilla for a paired metric."""
    metrics = {key: measure.metric for measures in measures_by_run.values() for key, measure in measures.items()}
    for (dataset, metric_name, is_target), rows in values.groupby(["dataset", "metric", "target"], sort=False):
        metric = metrics[MeasureKey(dataset, metric_name, is_target)]
        samples = build_samples(rows)
        for method, sample in samples.items():
            estimate = compute_estimate(sample, method, metric_name)
            if metric.is_total:
                estimate = estimate.scale_by(estimate.n)
            yield _SummaryRow(method, dataset, metric_name, *estimate)
            if metric.is_paired and method != VANILLA and VANILLA in samples:
                comparison = sample.compare_with(samples[VANILLA])
                if comparison is not None:
                    yield _SummaryRow(method, dataset, metric_name + PAIRED_SUFFIX, *comparison.difference)


def _write_summary(path: Path, job: SummaryJob, rows: Sequence[_SummaryRow]) -> None:
    methods = list(job.runs)
    sorted_rows = sorted(rows, key=lambda row: methods.index(row.method))
    table = pd.DataFrame([(job.backbone, job.task, *row) for row in sorted_rows], columns=COLUMNS)
    with write_atomically(path) as temporary_path:
        table.to_csv(temporary_path, index=False, float_format="%.6g")


def summarise(job: SummaryJob, out: list[Path]) -> None:
    """Write the task's summary, its values table and its image list to the three paths of `out`."""
    summary_path, values_path, image_list_path = out
    planned = _read_planned_images(job)
    scores_by_run = {}
    for method, run in job.runs.items():
        for repeat, score_paths in enumerate(run.scores):
            answers_path = run.answers if repeat == 0 else None
            scores_by_run[method, repeat] = _load_run_scores(score_paths, answers_path, planned, method)
    models = {images.attrs["model"] for images in scores_by_run.values()}
    if len(models) > 1:
        raise SacoError(f"The scores of {job.task} come from different models. Rerun with --forceall.")
    [model] = models

    rater_metrics = [
        build_rater_metric(name, rater.resolve_plugin().limits) for name, rater in job.scorers.raters.items()
    ]
    criteria = Criteria(job.concepts, job.thresholds, rater_metrics)
    vanilla = scores_by_run.get((VANILLA, 0))
    measures_by_run = {}
    for run_key, images in scores_by_run.items():
        if vanilla is not None:
            images["changed"] = images.digest != vanilla.digest
        measures_by_run[run_key] = compute_measures(images, vanilla, job.sets, criteria)

    values = build_values(job.task, measures_by_run, planned.cluster)
    rows = [*_compute_estimate_rows(values, measures_by_run), *_compute_fid_rows(job, scores_by_run)]
    _write_summary(summary_path, job, rows)
    score_files.save_scores(values_path, model, values)
    method_lists = [
        build_image_list(job, method, scores_by_run[method, 0], measures_by_run[method, 0]) for method in job.runs
    ]
    save_image_list(image_list_path, model, job, method_lists)


def read_summaries(paths: Sequence[Path]) -> pd.DataFrame:
    """Return the concatenated summaries at `paths`. A task or method named NA or 007 remains a string."""
    if not paths:
        return pd.DataFrame(columns=COLUMNS)
    dtypes = dict.fromkeys(TEXT_COLUMNS, str)
    summaries = [pd.read_csv(path, dtype=dtypes, keep_default_na=False, na_values=[""]) for path in paths]
    return pd.concat(summaries, ignore_index=True)
