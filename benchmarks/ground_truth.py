"""The error rates of ground truth on mini and wide, and its agreement with CLIP ViT-L/14 on methods' outputs.

The synthetic part for wide needs the `train` extra, and `npm` to fetch the artwork.
"""

import argparse
from collections.abc import Iterable, Mapping
from pathlib import Path

import pandas as pd
import torch

import saco
from benchmarks import real_outputs
from benchmarks.perturbations import PERTURBATIONS, Sample, generate_perturbed, generate_reconstructed
from saco.engine.model import Model
from saco.mini.ground_truths import GROUND_TRUTH_CLASSES
from saco.mini.scenes import TARGET_OBJECTS
from saco.mini.sprites import OBJECT_NAMES
from saco.mini.training import mini_model, wide_model
from saco.mini.training.artwork import fetch_artwork
from saco.mini.training.segmenter import SegmenterDataset
from saco.mini.truth import GroundTruth
from saco.mini.wide.objects import OBJECTS as WIDE_OBJECTS
from saco.scorers.clip import Clip

CLASSES = {"mini": OBJECT_NAMES, "wide": tuple(WIDE_OBJECTS)}
# The objects to remove, one per group for wide, and the number of images per object and method.
REMOVED_OBJECTS = {"mini": (TARGET_OBJECTS, 8), "wide": (tuple(WIDE_OBJECTS)[::3], 7)}


def build_dataset(name: str, artwork_directory: Path) -> SegmenterDataset:
    if name == "mini":
        return mini_model.build_segmenter_dataset()
    return wide_model.build_segmenter_dataset(fetch_artwork(artwork_directory))


def classify_samples(
    truth: GroundTruth, object_names: Iterable[str], samples: Mapping[str, Iterable[Sample]]
) -> pd.DataFrame:
    """Return one row per image and object. `samples` maps each perturbation to its images."""
    rows = [
        (perturbation, index, name, name in sample.objects, truth.shows(sample.image, name))
        for perturbation, perturbed in samples.items()
        for index, sample in enumerate(perturbed)
        for name in object_names
    ]
    return pd.DataFrame(rows, columns=["perturbation", "image", "object", "expected", "detected"])


def compute_error_rates(decisions: pd.DataFrame, group_column: str) -> pd.DataFrame:
    """Return recall and the false positive rate for each value of `group_column`, and for "all"."""
    decisions = pd.concat([decisions, decisions.assign(**{group_column: "all"})])
    present, absent = (
        decisions[decisions.expected == expected].groupby(group_column, sort=False).detected
        for expected in (True, False)
    )
    return pd.DataFrame(
        {
            "present": present.size(),
            "missed": present.size() - present.sum(),
            "recall": present.mean(),
            "absent": absent.size(),
            "false_positives": absent.sum(),
            "false_positive_rate": absent.mean(),
        }
    )


def report_synthetic(truth: GroundTruth, model: Model, dataset: SegmenterDataset, image_count: int, seed: int) -> None:
    samples = {name: generate_perturbed(dataset, name, image_count, seed) for name in PERTURBATIONS}
    samples["VAE round trip"] = generate_reconstructed(dataset, model, image_count, seed)
    decisions = classify_samples(truth, dataset.sprites, samples)
    for group_column in ("perturbation", "object"):
        print(compute_error_rates(decisions, group_column).round(4).to_string(), flush=True)
    has_false_positive = (
        (decisions.detected & ~decisions.expected).groupby([decisions.perturbation, decisions.image]).any()
    )
    print(f"Images with any false positive: {has_false_positive.sum()} of {len(has_false_positive)}")


def report_real(name: str, truth: GroundTruth, model: Model, output_directory: Path) -> None:
    outputs = list(real_outputs.generate_outputs(model, *REMOVED_OBJECTS[name], with_evar=name == "mini"))
    clip = Clip("ViT-L-14-quickgelu", "openai", torch.device("cpu"), torch.float32)
    verdicts = real_outputs.compare_with_clip(truth, clip, outputs, CLASSES[name])
    print(pd.crosstab(verdicts.by_truth, verdicts.by_clip), flush=True)
    output_directory.mkdir(parents=True, exist_ok=True)
    verdicts.to_csv(output_directory / f"{name}.csv", index_label="index")
    for is_agreement, group in verdicts.groupby(verdicts.by_truth == verdicts.by_clip):
        path = output_directory / f"{name}-{'agreements' if is_agreement else 'disagreements'}.png"
        real_outputs.save_contact_sheet(outputs, list(group.index), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=GROUND_TRUTH_CLASSES, default=list(GROUND_TRUTH_CLASSES))
    parser.add_argument("--parts", nargs="+", choices=("synthetic", "real"), default=["synthetic"])
    parser.add_argument("--images", type=int, default=500, help="images per perturbation")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the synthetic images")
    parser.add_argument(
        "--out", type=Path, default=Path("results/ground_truth"), help="the directory for artwork and contact sheets"
    )
    options = parser.parse_args()
    for name in options.models:
        print(name)
        truth, model = GROUND_TRUTH_CLASSES[name](), saco.load(name, device="cpu")
        if "synthetic" in options.parts:
            dataset = build_dataset(name, options.out / "artwork")
            report_synthetic(truth, model, dataset, options.images, options.seed)
        if "real" in options.parts:
            report_real(name, truth, model, options.out)


if __name__ == "__main__":
    main()
