"""The stages that prepare methods: collecting and calibrating books, and training weights."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path

from saco.books.book import Book
from saco.books.settings import CalibrationSettings, CollectionSettings, EditingSettings
from saco.calibration.collection import CollectionSample, build_samples, collect_tokens
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.core.images import RgbImage
from saco.methods.training import Training
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept, PromptPair
from saco.scorers.plugins import get_detector_class, load_detector
from saco.study.config.sections import BackboneConfig, MethodConfig
from saco.study.planning.jobs import MethodSpec
from saco.study.stages.method_building import build_materials
from saco.study.stages.model_cache import load_activation_collector, load_model


def _read_pairs(path: Path) -> tuple[list[PromptPair], bool]:
    content = json.loads(path.read_bytes())
    return [PromptPair(pair["harmful"], pair["benign"]) for pair in content["pairs"]], content["sensitive"]


def read_samples(path: Path, images: int, repeat: int = 0) -> tuple[list[CollectionSample], bool]:
    """Return `images` samples of each prompt pair in the file, and whether the prompts are sensitive."""
    pairs, sensitive = _read_pairs(path)
    return build_samples(pairs * images, repeat), sensitive


def _has_detection(detector_name: str, min_score: float, image: RgbImage) -> bool:
    labels = get_detector_class(detector_name).labels
    detections = load_detector(detector_name).detect(image)
    return any(detection.label in labels and detection.score > min_score for detection in detections)


def collect_book(
    backbone: BackboneConfig,
    concept: str,
    pairs: Path,
    images: int,
    collection: CollectionSettings,
    editing: EditingSettings,
    acceptance: tuple[str, float] | None,
    repeat: int,
    out: Path,
) -> None:
    """Write the uncalibrated book. `acceptance` is a detector's name and the score that a sample must exceed."""
    samples, sensitive = read_samples(pairs, images, repeat)
    accept = partial(_has_detection, *acceptance) if acceptance else None
    model = load_model(backbone)
    collect_tokens(model, concept, samples, collection, editing=editing, sensitive=sensitive, accept=accept).save(out)


def calibrate_book(
    backbone: BackboneConfig,
    book: Path,
    pairs: Path,
    everyday: list[Path],
    concept: Concept,
    judge: str | Path,
    calibration: CalibrationSettings,
    out: Path,
) -> None:
    """Write the calibrated book. `everyday` holds the file of background prompts, if the model has one."""
    collected = Book.load(book)
    collected = replace(collected, entries=(collected.entries[0].with_concept(concept),))
    extra_pairs = _read_pairs(pairs)[0] if concept.subject else []
    background = BackgroundPrompts.read_file(everyday[0]) if everyday else None
    collector = load_activation_collector(backbone)
    pipeline = BookPipeline(collector.model, STUDY_SETTINGS, background, collector=collector)
    pipeline.calibrate(collected, calibration, judge, extra_pairs).save(out)


def train_weights(
    backbone: BackboneConfig,
    method: MethodConfig,
    subject: MethodSpec,
    training: Training,
    everyday: list[Path],
    out: Path,
) -> None:
    """Write a method's weights. `everyday` is only a cache key: a method reads that file from the model's directory."""
    method.recipe.resolve_plugin().learn(build_materials(subject, backbone), training, out)
