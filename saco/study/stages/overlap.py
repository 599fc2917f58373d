"""The overlap stage: compares the positions that Algorithm 1 selects with the concept's ground truth mask."""

from pathlib import Path

import pandas as pd
import torch
from torch.nn import functional as F

from saco.books.masks import Mask
from saco.books.settings import CollectionSettings
from saco.calibration.collection import select_positions
from saco.core.batches import batched
from saco.core.files import write_text
from saco.core.names import normalize_name
from saco.mini.ground_truths import GROUND_TRUTH_CLASSES
from saco.scorers.statistics import estimate_mean
from saco.study.config.sections import BackboneConfig
from saco.study.stages.books import read_samples
from saco.study.stages.model_cache import load_model

IMAGE_COUNT = 40


def _compute_overlap_metrics(selected: Mask, pixel_mask: Mask) -> dict[str, float]:
    """Compare `selected`, a mask on a token grid, with `pixel_mask` average-pooled to that grid."""
    height, width = selected.shape
    coverage = F.adaptive_avg_pool2d(torch.tensor(pixel_mask[None]).float(), (height, width))[0].numpy()
    intersection = coverage[selected].sum()
    selected_count = selected.sum()
    return {
        "precision": intersection / max(selected_count, 1),
        "recall": intersection / coverage.sum(),
        "iou": intersection / (selected_count + coverage.sum() - intersection),
        "precision_by_chance": coverage.mean(),
    }


def measure_overlap(
    backbone: BackboneConfig,
    truth: str,
    task: str,
    concept: str,
    pairs: Path,
    collection: CollectionSettings,
    out: Path,
) -> None:
    """Write each metric's mean per scale, over the images that contain `concept`."""
    model = load_model(backbone)
    ground_truth = GROUND_TRUTH_CLASSES[truth]()
    object_name = normalize_name(concept)
    samples = read_samples(pairs, IMAGE_COUNT)[0][:IMAGE_COUNT] if ground_truth.knows(object_name) else []
    rows = []
    for batch in batched(samples, model.batch_size):
        drawing = model.start([sample.harmful for sample in batch], [sample.seed for sample in batch])
        selections = select_positions(drawing, concept, collection)
        for index, features in enumerate(drawing.finish().features):
            pixel_mask = ground_truth.mask(model.decode_features(features), object_name)
            if not pixel_mask.any():
                continue
            for scale, selected in selections.items():
                metrics = _compute_overlap_metrics(selected[index], pixel_mask)
                rows += [(scale, name, value) for name, value in metrics.items()]
    groups = pd.DataFrame(rows, columns=["scale", "metric", "value"]).groupby(["scale", "metric"]).value
    table = [(task, *key, *estimate_mean(values, kind="score")) for key, values in groups]
    columns = ["task", "scale", "metric", "value", "low", "high", "n"]
    write_text(out, pd.DataFrame(table, columns=columns).to_csv(index=False))
