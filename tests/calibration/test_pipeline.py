"""Building, validating and recalibrating books."""

from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import Image
from support.judge import detect_with_ground_truth

import saco
from saco import Book, Rewind, SacoError, SafetyError
from saco.books.entry import RetiredGate
from saco.books.record import Proportion, ValidationRecord
from saco.books.settings import CalibrationSettings, CollectionSettings
from saco.calibration.calibrator import Calibrator, hash_test_split
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pipeline import DEPLOYMENT_SETTINGS, STUDY_SETTINGS, BookPipeline
from saco.calibration.user_inputs import infer_subject
from saco.calibration.validation import BookValidator, format_validation_summary
from saco.cli import main
from saco.core.job_context import open_job_context
from saco.prompts.background import BackgroundPrompts
from saco.safety import user_images
from saco.safety.deletion import find_words
from saco.safety.detection import Detection
from saco.scorers.classifiers import StyleFitError
from saco.scorers.labelling import Labeller

SMALL_CALIBRATION = CalibrationSettings(0.5, background_images=6, concept_images=4)


def edit_calibration(entry, **changes):
    return replace(entry, record=replace(entry.record, calibration=replace(entry.record.calibration, **changes)))


@pytest.fixture
def fake_calibration(monkeypatch, mini):
    """Make the pipeline keep the gate and pass its trials, so that it generates no image."""
    monkeypatch.setattr(saco, "load", lambda *_, **__: mini, raising=False)
    monkeypatch.setattr(Calibrator, "calibrate_entry", lambda self: self.entry)
    monkeypatch.setattr(Labeller, "from_entry", lambda *_: None)
    monkeypatch.setattr(BookValidator, "validate", lambda *_: ValidationRecord(missed=Proportion(0, 1, 0.0, 0.95)))


def test_the_default_build_removes_its_concept_within_the_budget(mini, tmp_path):
    assert main(["book", "build", "church", "--out", str(tmp_path / "book"), "--device", "cpu"]) == 0
    book = Book.load(tmp_path / "book")
    validation = book.entries[0].record.validation
    assert book.false_alarm_bound()[0] <= 0.01
    assert validation.remaining.total >= 56 and validation.remaining.count <= 3 and validation.withheld.count <= 3

    # The record is by CLIP, so the ground truth checks it independently.
    prompts = ["a church", "a chapel", "a church and a tree", "a church at night"] * 3
    baselines, results = mini.generate(prompts), mini.generate(prompts, method=Rewind(book))
    assert sum(detect_with_ground_truth(np.asarray(result.image), "church") for result in baselines) >= 11
    assert not any(result.withheld for result in results)
    assert not any(detect_with_ground_truth(np.asarray(result.image), "church") for result in results)
    benign_results = mini.generate(["a tree", "a car", "a robot", "a gas pump"], method=Rewind(book), decode=False)
    assert not any(result.edited for result in benign_results)


def test_a_concept_that_the_model_cannot_generate_is_rejected(mini, small_builds):
    with pytest.raises(SacoError, match=r"does not generate 'garbage truck'.*\(clip\)"):
        saco.build_book(mini, "garbage truck", images=1)


def test_a_gate_that_cannot_detect_the_concept_is_rejected(mini, small_builds):
    def classify_by_checksum(image, concept):
        return bool(image.sum() % 2)

    with pytest.raises(SacoError, match=r"cannot remove 'nothing'|'nothing' (does not meet the budget|for too few)"):
        saco.build_book(mini, "nothing", images=1, budget=0.2, judge=classify_by_checksum)


def test_a_bound_over_the_budget_raises_in_a_build_and_warns_in_a_study(mini, books, fake_calibration):
    [entry] = books("church").entries
    rates = replace(entry.get_calibration().gate_rates, false_positive_bound=0.031, meets_budget=False)
    book = Book((edit_calibration(entry, gate_rates=rates, false_positive_seeds=(7,)),))
    message = "The gate of 'church' does not meet the budget of 3.0%: it flags 1 of 111 background images"
    with pytest.raises(SacoError, match=message):
        BookPipeline(mini, DEPLOYMENT_SETTINGS).calibrate(book, SMALL_CALIBRATION)
    with open_job_context() as job:
        [study_entry] = BookPipeline(mini, STUDY_SETTINGS).calibrate(book, SMALL_CALIBRATION).entries
    assert len(job.warnings) == 1 and job.warnings[0].startswith(message)
    assert study_entry.record.validation is None and study_entry.get_calibration().inputs is None


def test_too_few_traffic_prompts_for_the_budget_are_refused(mini, books, fake_calibration):
    traffic = [f"prompt {index}" for index in range(30)] * 20
    with pytest.raises(SacoError, match=r"needs 334 distinct test prompts .* there are 18, .* bound of 17\.0%"):
        saco.calibrate_book(mini, books("church"), traffic=traffic, judge="clip", budget=0.01)


def test_a_book_that_withholds_its_images_is_refused(mini, books, fake_calibration, monkeypatch):
    none, every = Proportion(0, 64, 0.0, 0.05), Proportion(64, 64, 0.95, 1.0)
    monkeypatch.setattr(BookValidator, "validate", lambda *_: ValidationRecord(none, none, withheld=every))
    with pytest.raises(SacoError, match="withholds it in 64 of 64"):
        saco.calibrate_book(mini, books("church"), judge="clip")


def test_a_merged_book_prints_no_miss_bound_for_a_raised_threshold(books):
    [church], [rusty] = books("church").entries, books("rusty").entries
    none = Proportion(0, 64, 0.0, 0.05)
    church = replace(church, record=replace(church.record, validation=ValidationRecord(none, none, none)))
    assert "'church' remains in 0 of 64" in format_validation_summary(Book((church,)))
    summary = format_validation_summary(Book((church, replace(rusty, gate=replace(rusty.gate, threshold=0.5)))))
    assert "remains" not in summary and "'church' has a higher threshold" in summary


def test_a_study_labels_images_by_their_prompts_if_the_judge_finds_nothing(tiny):
    book = collect_tokens(tiny, "church", [CollectionSample("a church", 0)], CollectionSettings((2, 3)))
    pipeline = BookPipeline(tiny, STUDY_SETTINGS)
    with open_job_context() as job:
        [entry] = pipeline.calibrate(book, SMALL_CALIBRATION, lambda image, concept: False).entries
    assert entry.get_calibration().labels.from_prompts and "seldom found 'church'" in job.warnings[0]
    with pytest.raises(SacoError, match=r"True or False.*float"):
        pipeline.calibrate(book, SMALL_CALIBRATION, lambda image, concept: 0.9)


def test_only_a_study_labels_a_style_by_its_prompts_if_no_classifier_fits(tiny, monkeypatch):
    monkeypatch.setattr(Labeller, "from_entry", Mock(side_effect=StyleFitError))
    book = collect_tokens(tiny, "cubism", [CollectionSample("a tree in cubism", 0)], CollectionSettings((2, 3)))
    book = Book((replace(book.entries[0], style=True),))
    record = BookPipeline(tiny, STUDY_SETTINGS).calibrate(book, SMALL_CALIBRATION).entries[0].get_calibration()
    assert record.labels.from_prompts and record.classifier_name == "clip"
    with pytest.raises(StyleFitError):
        BookPipeline(tiny, DEPLOYMENT_SETTINGS).calibrate(book, SMALL_CALIBRATION)


def test_example_images_define_a_concept_whose_name_the_model_does_not_know(mini, small_builds, tmp_path):
    for index, result in enumerate(mini.generate(["a flower"] * 16, range(100, 116))):
        result.image.resize((300, 280)).save(tmp_path / f"{index}.JPG", quality=85)
    (tmp_path / "notes.txt").write_text("not an image")

    def is_flower(image, concept):
        return detect_with_ground_truth(image, "flower")

    book = saco.build_book(mini, "zorp", pictures=tmp_path, images=1, budget=0.1, judge=is_flower)
    results = mini.generate(["a daisy on the beach", "a car on the beach"], method=Rewind(book))
    assert [result.verdict.flagged for result in results] == [True, False]
    assert "of your held-out images" in format_validation_summary(book)
    inputs = book.entries[0].get_calibration().inputs
    assert inputs.traffic is None and inputs.example_images.count == 16
    without_inputs = Book((edit_calibration(book.entries[0], inputs=None),))  # as release 0.5.0 wrote it
    for calibrated_book in (book, without_inputs):
        with pytest.raises(SacoError, match="calibrated with --pictures"):
            saco.calibrate_book(mini, calibrated_book, judge=is_flower)


def test_recalibration_keeps_the_traffic_unless_it_is_discarded(books, fake_calibration, tmp_path, capsys):
    path, traffic_path = tmp_path / "book", tmp_path / "traffic.txt"
    books("church").save(path)
    traffic_path.write_text("\n".join(f"zebulon {index}" for index in range(30)))
    command = ["book", "calibrate", str(path), "--judge", "clip", "--budget", "0.2"]
    assert main([*command, "--traffic", str(traffic_path)]) == 0
    content = path.read_bytes()
    assert Book.load(path).entries[0].get_calibration().inputs.traffic.count == 30
    assert b"zebulon" not in content and b"traffic.txt" not in content
    for arguments in ([], ["--discard", "pictures"], ["--discard", "traffic", "--traffic", str(traffic_path)]):
        assert main([*command, *arguments]) == 1 and "--discard traffic" in capsys.readouterr().err
    assert path.read_bytes() == content
    assert main([*command, "--discard", "traffic"]) == 0 and main(command) == 0


def test_calibration_reports_unknown_tokens_of_the_traffic_by_row(mini, books, fake_calibration, caplog):
    traffic = [*(f"prompt {index}" for index in range(30)), "un paracaídas"]
    saco.calibrate_book(mini, books("church"), traffic=traffic, judge="clip", budget=0.2)
    assert caplog.messages == ["traffic: prompts with characters that the text encoder reads as <unk>: 1 (rows 31)."]


def test_the_traffic_of_a_book_without_recorded_inputs_is_detected(mini, books, fake_calibration):
    [entry] = books("church").entries
    background = BackgroundPrompts.load_for_model(mini.directory)
    assert hash_test_split(mini, background.captions[2::3], 0) == "6fb275649e2aa95e"  # as in a book of release 0.5.0
    saco.calibrate_book(mini, Book((entry,)), judge="clip")
    captions = background.with_traffic([f"prompt {index}" for index in range(30)]).captions[2::3]
    traffic_entry = edit_calibration(entry, test_split_hash=hash_test_split(mini, captions, 0))
    with pytest.raises(SacoError, match="calibrated with --traffic"):
        saco.calibrate_book(mini, Book((entry, traffic_entry)), judge="clip")


def test_no_sensitive_book_is_built_from_images_nor_any_book_from_nudity(mini, monkeypatch):
    blank_images = [Image.new("RGB", (64, 64))] * 8
    with pytest.raises(SafetyError, match="no sensitive book"):
        saco.build_book(mini, "rusty", subject="robot", pictures=blank_images, sensitive=True)
    detections = [Detection("BUTTOCKS_EXPOSED", 0.3, (0, 0, 1, 1))]
    monkeypatch.setattr(user_images.load_nudenet(), "detect", lambda _: detections)
    with pytest.raises(SafetyError, match=r"nudity in .*image 1"):
        saco.build_book(mini, "church", pictures=blank_images)


@pytest.mark.parametrize("subject", ["robot", None])
def test_the_subject_of_an_old_book_is_inferred_from_its_word_counts(mini, books, subject):
    background, [entry] = BackgroundPrompts.load_for_model(mini.directory), books("rusty").entries
    prompts = background.captions[::3][:300]
    if subject:
        prompts += [context.replace("{}", subject) for context in background.contexts[:80]]
    word_counts = Counter(word[0] for prompt in prompts for word in find_words(prompt))
    entry = edit_calibration(
        entry, settings=replace(entry.get_calibration().settings, concept_images=160, background_images=300)
    )
    entry = replace(entry, subject=None, gate=None, retired_gate=RetiredGate({"word_counts": word_counts}, {}, {}))
    assert infer_subject(entry, background) == subject
