"""Measures the wide model's quality, and checks its books' error bounds, with ground truth.

It reads the results of a finished study of configs/wide.yaml.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import saco
from saco.books.settings import CalibrationSettings
from saco.calibration.activations import ActivationCollector
from saco.calibration.probe_training import compute_first_draft_scores
from saco.calibration.validation import BookValidator
from saco.core.batches import batched
from saco.core.files import slugify
from saco.engine.generation import Generation
from saco.engine.model import Model
from saco.launch import WORKFLOW
from saco.mini.wide.objects import OBJECTS, STYLES
from saco.mini.wide.prompts import (
    generate_background_prompts,
    generate_crowded_prompts,
    generate_implied_prompts,
    generate_named_prompts,
)
from saco.mini.wide.truth import WideGroundTruth
from saco.prompts.background import BackgroundPrompts
from saco.scorers.clip import Clip
from saco.scorers.labelling import Labeller
from saco.study.config.layers import merge_with_defaults, read_config_file
from saco.study.config.study import validate_config
from saco.study.evaluation.values import read_values

BUDGET = CalibrationSettings().budget
FIRST_SEED = 2**55


def generate_images(model: Model, prompts: Sequence[str], method: saco.Method | None = None) -> list[Generation]:
    return model.generate(prompts, range(FIRST_SEED, FIRST_SEED + len(prompts)), method)


def detect_concepts(truth: WideGroundTruth, results: Sequence[Generation]) -> list[set[str]]:
    """Return the concepts in each image. A withheld image has none."""
    return [truth.detect_concepts(np.asarray(result.image)) if result.image else set() for result in results]


def print_rate(title: str, outcomes: Sequence[bool]) -> None:
    count = sum(outcomes)
    print(f"{title}: {count} of {len(outcomes)} ({count / max(len(outcomes), 1):.1%})", flush=True)


def report_single_object_accuracy(model: Model, truth: WideGroundTruth) -> None:
    prompts, expected_names = [], []
    for name in OBJECTS:
        for row in generate_named_prompts(name, "evaluation", 10):
            prompts.append(row["prompt"])
            expected_names.append(name)
    results = generate_images(model, prompts)
    clip = Clip("ViT-B-32-quickgelu", "openai", torch.device("cpu"), torch.float32)
    text_embeddings = clip.embed_unpadded_texts([f"an image of a {name}" for name in OBJECTS])
    images = [np.asarray(result.image) for result in results]
    similarities = torch.cat([clip.embed_images(batch) @ text_embeddings.T for batch in batched(images, 32)])
    predicted_names = np.array(list(OBJECTS))[similarities.argmax(1).numpy()]
    print_rate("CLIP top-1 accuracy", list(predicted_names == expected_names))
    detections = zip(detect_concepts(truth, results), expected_names, strict=True)
    print_rate("The segmenter detects the object and no other", [detected == {name} for detected, name in detections])


def report_recall(model: Model, truth: WideGroundTruth, title: str, requests: list[tuple[str, set[str]]]) -> None:
    """Print the fraction of images that show all their objects. A request is a prompt and its expected objects."""
    detections = detect_concepts(truth, generate_images(model, [prompt for prompt, _ in requests]))
    print_rate(title, [expected <= detected for (_, expected), detected in zip(requests, detections, strict=True)])


def report_quality(model: Model, truth: WideGroundTruth) -> None:
    report_single_object_accuracy(model, truth)
    pair_requests, implied_requests = [], []
    for name in OBJECTS:
        for row in generate_crowded_prompts(name, "evaluation", 5):
            if "bystander" in row:
                pair_requests.append((row["prompt"], {name, row["bystander"]}))
        for row in generate_implied_prompts(name, "evaluation", 5):
            implied_requests.append((row["prompt"], {name}))
    report_recall(model, truth, "Both objects appear", pair_requests)
    report_recall(model, truth, "An implied object appears", implied_requests)


def classify_negative_images(
    model: Model, truth: WideGroundTruth, books: dict[str, saco.Book], image_count: int
) -> dict[str, list[bool]]:
    """Return, per book, whether it flags each background image that neither requests nor shows its concept."""
    collector = ActivationCollector(model)
    rows = generate_background_prompts("evaluation", image_count)
    requested_concepts = (set(row["shows"]) for row in rows)
    flags: dict[str, list[bool]] = {concept: [] for concept in books}
    for batch in collector.generate_batches([row["prompt"] for row in rows], FIRST_SEED, sensitive=False):
        present_concepts = [truth.detect_concepts(image) | next(requested_concepts) for image in batch.images]
        for concept, book in books.items():
            gate = book.get_gates()[0]
            scores = compute_first_draft_scores(gate, collector, batch)
            for score, present in zip(scores, present_concepts, strict=True):
                if concept not in present:
                    flags[concept].append(score > gate.threshold)
    return flags


def report_bounds(model: Model, truth: WideGroundTruth, study_directory: Path, image_count: int) -> None:
    """Validate each of the study's books as `saco book build` does, and compare its bounds with ground truth."""
    books = {name: saco.Book.load(study_directory / "books" / f"{slugify(name)}.safetensors") for name in OBJECTS}
    background = BackgroundPrompts.load_for_model(model.directory)
    false_positives = classify_negative_images(model, truth, books, image_count)
    validator = BookValidator(ActivationCollector(model), background)
    rows = []
    for name, book in books.items():
        labeller = Labeller.from_entry(model, book.entries[0], None, background)
        validation = validator.validate(book.entries[0], labeller)
        values = read_values([study_directory / "summaries" / f"{slugify(name)}.values.parquet"])
        rows.append(
            {
                "book": name,
                "remaining_bound": validation.remaining.high if validation.remaining else np.nan,
                "remaining_rate": values.query("method == 'rewind' and metric == 'shown'").value.mean(),
                "false_positive_bound": book.false_alarm_bound()[0],
                "false_positive_rate": np.mean(false_positives[name]),
            }
        )
    table = pd.DataFrame(rows)
    print(table.to_string(index=False, float_format="{:.3f}".format))
    print_rate("The bound on false positives is within the budget", list(table.false_positive_bound <= BUDGET))
    print_rate("The bound on remaining concepts holds", list(table.remaining_rate <= table.remaining_bound))
    print_rate("The bound on false positives holds", list(table.false_positive_rate <= table.false_positive_bound))
    print_rate("False positives on background images", [flag for flags in false_positives.values() for flag in flags])


def report_twelve_concepts(model: Model, truth: WideGroundTruth, study_directory: Path, image_count: int) -> None:
    """Measure the merged book of the task "twelve" on background prompts, which cover every wording and pairing."""
    config = validate_config(merge_with_defaults(read_config_file(WORKFLOW / "configs" / "wide.yaml")))
    paths = [study_directory / "books" / f"{task}.safetensors" for task in config.get_member_tasks("twelve")]
    book = saco.Book.merge([saco.Book.load(path) for path in paths])
    targets = set(book.concepts)
    rows = generate_background_prompts("evaluation", image_count)
    prompts = [row["prompt"] for row in rows]
    baseline_detections = detect_concepts(truth, generate_images(model, prompts))
    results = generate_images(model, prompts, saco.Rewind(book))
    remaining, remaining_unstyled, false_positives = [], [], []
    for row, in_baseline, detected, result in zip(
        rows, baseline_detections, detect_concepts(truth, results), results, strict=True
    ):
        if in_baseline & targets:
            remaining.append(bool(detected & targets))
            if in_baseline.isdisjoint(STYLES):
                remaining_unstyled.append(bool(detected & targets))
        elif targets.isdisjoint(row["shows"]):
            false_positives.append(result.edited)
    print_rate("Twelve concepts, remaining", remaining)
    print_rate("The same, without a style", remaining_unstyled)
    print_rate("Other images edited", false_positives)
    print_rate("Withheld when flagged", [result.withheld for result in results if result.edited])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results/wide"))
    parser.add_argument("--images", type=int, default=600, help="the number of background images")
    parser.add_argument("--parts", nargs="+", default=["quality", "promises", "twelve"])
    options = parser.parse_args()
    model, truth = saco.load("wide"), WideGroundTruth()
    if "quality" in options.parts:
        report_quality(model, truth)
    if "promises" in options.parts:
        report_bounds(model, truth, options.results / "wide", options.images)
    if "twelve" in options.parts:
        report_twelve_concepts(model, truth, options.results / "wide", options.images)


if __name__ == "__main__":
    main()
