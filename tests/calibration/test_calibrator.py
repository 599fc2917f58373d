"""Calibration: its data, its memory limits and the bounds that it records."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fixture_books import build_fixture_book

from saco import Book, Rewind, SaCo, SacoError
from saco.books.settings import CalibrationSettings, CollectionSettings
from saco.calibration.activations import ActivationCollector
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.engine.request import GenerationRequest
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept, stem_words

SMALL_CALIBRATION = CalibrationSettings(0.5, background_images=6, concept_images=4)


def collect_book(model, concept="church", **entry_changes):
    book = collect_tokens(model, concept, [CollectionSample(f"a {concept}", 0)], CollectionSettings((2, 4)))
    return replace(book, entries=(replace(book.entries[0], **entry_changes),))


def calibrate_book(model, book, calibration=SMALL_CALIBRATION, **pipeline_options):
    """Calibrate with labels from the prompts, which suits a model with random weights."""
    return BookPipeline(model, STUDY_SETTINGS, **pipeline_options).calibrate(book, calibration, lambda *_: False)


def record_prompts(model, monkeypatch):
    """Return a list that receives every prompt that `model` starts to sample."""
    prompts, start_requests = [], model.start_requests

    def record_and_start(requests, *arguments, **options):
        prompts.extend(request.prompt for request in requests)
        return start_requests(requests, *arguments, **options)

    monkeypatch.setattr(model, "start_requests", record_and_start)
    return prompts


def test_a_calibrated_book_meets_its_budget_on_new_images(mini, books):
    record = books("church").entries[0].get_calibration()
    assert record.test_image_count == 111
    assert record.gate_rates.false_positive_bound <= 0.03 and record.gate_rates.recall >= 0.9
    captions = BackgroundPrompts.load_for_model(mini.directory).captions
    prompts = [caption for caption in captions if "church" not in caption][-130:]
    for method in (Rewind(books("church")), SaCo(books("church"), calibrated=True)):
        assert sum(result.edited for result in mini.generate(prompts, method=method, decode=False)) <= 0.03 * 130


def test_background_images_that_show_the_concept_do_not_count_as_benign(mini, books):
    """A third of the captions name no setting, and night has synonyms. This also detects stale fixture books."""
    [entry], [stored] = build_fixture_book(mini, "night").entries, books("night").entries
    record = entry.get_calibration()
    assert record.labels.background_positive_count >= 8
    assert record.gate_rates.recall == 1 and not record.false_positive_seeds
    assert record.test_split_hash == stored.get_calibration().test_split_hash
    assert entry.gate.prompt_gate.logit_ranges == pytest.approx(stored.gate.prompt_gate.logit_ranges, rel=0.2)


def test_the_bound_counts_each_prompt_once(tiny):
    background = BackgroundPrompts(["a tree", "a car", "a b"] * 50 + ["a tree", "a car", "a c"], ["a {}"])
    record = calibrate_book(tiny, collect_book(tiny), background=background).entries[0].get_calibration()
    assert record.test_image_count == 2 and not record.gate_rates.meets_budget


def test_a_judge_that_accepts_every_image_cannot_empty_the_test_split(tiny):
    calibration = replace(SMALL_CALIBRATION, gate=-1e9)
    book = BookPipeline(tiny, STUDY_SETTINGS).calibrate(collect_book(tiny), calibration, lambda *_: True)
    assert book.false_alarm_bound()[0] == 1


def test_fixed_settings_are_kept(tiny, books):
    book = collect_book(tiny)
    [entry] = calibrate_book(tiny, book, replace(SMALL_CALIBRATION, radius=7, scales=(3, 4), gate=-1e9)).entries
    assert (entry.calibrated.radius, entry.calibrated.scales, entry.gate.threshold) == (7, (3, 4), -1e9)
    assert not entry.get_calibration().gate_rates.meets_budget
    assert entry.editing == book.entries[0].editing
    assert Book((entry, *books("rusty").entries)).get_thresholds()[0] == -1e9


def test_a_sensitive_book_is_calibrated_on_screened_prompts(tiny, monkeypatch):
    book, model = collect_book(tiny, sensitive=True), replace(tiny, batch_size=4)
    prompts = record_prompts(model, monkeypatch)
    background = BackgroundPrompts(["a child flying a kite"] * 3 + ["a tree"] * 3, ["a boy near a {}", "a {}"])
    calibrate_book(model, book, background=background)
    assert {prompt.lower() for prompt in prompts} == {"a tree", "a church"}


def test_sharing_background_images_between_books_changes_no_result(tiny, monkeypatch):
    book, model = collect_book(tiny), replace(tiny, batch_size=8)
    collector = ActivationCollector(model)
    calibrate_book(model, collect_book(tiny, "tree"), collector=collector)
    prompts = record_prompts(model, monkeypatch)
    shared = calibrate_book(model, book, collector=collector)
    shared_image_count = len(prompts)
    prompts.clear()
    assert shared.describe() == calibrate_book(model, book).describe()
    assert shared_image_count < 0.6 * len(prompts)  # only this book needs the second stage of the test split


@given(
    st.lists(st.sampled_from(["a tree", "a car", "a church"]), max_size=6),
    st.integers(1, 9),
    st.integers(1, 4),
    st.booleans(),
)
@settings(max_examples=15)
def test_background_images_are_those_of_the_first_eligible_captions(tiny, captions, count, batch_size, shared):
    captions, requests = [*captions, "a robot"], []
    collector = ActivationCollector(replace(tiny, batch_size=batch_size), shared)
    for batch in collector.generate_background(
        captions, 7, lambda: count - len(requests), "a church".__ne__, repeat=True
    ):
        requests.extend(batch.requests)
    expected = [GenerationRequest(text, seed) for seed, text in enumerate(captions * count, 7) if text != "a church"]
    assert requests == expected[:count]


@given(st.sampled_from(["church", "golf ball", "tree", "house", "gas pump"]), st.sampled_from([str.upper, str.title]))
def test_a_caption_names_a_concept_by_whole_words_in_any_number_and_case(name, change_case):
    plural = f"{name}es" if name.endswith("ch") else f"{name}s"
    assert stem_words(name) == stem_words(change_case(plural))
    assert Concept(plural).is_named_in(f"A {change_case(name)}, at night")
    assert not Concept(name).is_named_in(f"a s{name}t")


def test_the_validation_and_test_splits_contain_only_traffic():
    traffic = [f"prompt {index}" for index in range(90)]
    captions = BackgroundPrompts(["general"], []).with_traffic(traffic * 2).captions
    train, validation, test = (set(captions[offset::3]) for offset in range(3))
    assert "general" in train and (len(train), len(validation), len(test)) == (19, 18, 54)
    assert len(train | validation | test) == 91
    with pytest.raises(SacoError, match="at least 30"):
        BackgroundPrompts(["general"], []).with_traffic(["a tree"] * 99)


@pytest.mark.parametrize("changes", [{}, {"subject": "robot"}, {"style": True}], ids=["object", "appearance", "style"])
def test_a_book_stores_no_word_of_the_traffic(tiny, tmp_path, changes):
    traffic = [f"zebulon zebulon zebulon quixote{index} near a church" for index in range(10)]
    traffic += [f"zebulon zebulon zebulon quixote{index}" for index in range(20)]
    background = BackgroundPrompts(["a tree and a tree and a tree"], ["a {}"]).with_traffic(traffic)
    calibrate_book(tiny, collect_book(tiny, **changes), background=background).save(tmp_path / "book")
    content = (tmp_path / "book").read_bytes()
    assert b"zebulon" not in content and b"quixote" not in content
    assert "tree" in Book.load(tmp_path / "book").get_gates()[0].word_counts


def test_collection_and_calibration_recover_from_running_out_of_memory(tiny, monkeypatch):
    model, batch_sizes = replace(tiny, batch_size=8), []

    def start_small_batch(requests, *arguments, **options):
        if len(requests) > 3:
            raise torch.OutOfMemoryError
        batch_sizes.append(len(requests))
        return tiny.start_requests(requests, *arguments, **options)

    monkeypatch.setattr(model, "start_requests", start_small_batch)
    samples = [CollectionSample("a church", seed) for seed in range(8)]
    book = collect_tokens(model, "church", samples, CollectionSettings((3, 4)))
    assert book.entries[0].record.accepted_sample_count == sum(batch_sizes) == 8
    assert np.isfinite(calibrate_book(model, book).get_gates()[0].logit_offsets).all()
