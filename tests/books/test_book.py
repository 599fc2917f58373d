"""Merging books, and their files in this and earlier formats."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support.fixture_books import BUILD_OPTIONS, get_book_path
from support.tiny import write_model
from support.tokens import make_tokens

import saco
from saco import Book, Rewind, SaCo, SacoError
from saco.books.schema import FORMAT_VERSION
from saco.calibration.validation import format_validation_summary
from saco.core.stored import read_container, write_container

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def book_path(tmp_path, tiny):
    harmful, benign = {3: make_tokens([1, 2], 16)}, {3: make_tokens([7, 8], 16)}
    book = Book.from_tokens(harmful, benign, concept='a "b"/c', model=tiny.identity)
    sensitive_book = replace(book, entries=(replace(book.entries[0], sensitive=True),))
    Book.merge([book, sensitive_book]).save(tmp_path / "book.safetensors")
    return tmp_path / "book.safetensors"


def read_header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["saco"])


def test_a_book_round_trips_through_its_file(book_path, tiny):
    book = Book.load(book_path)
    assert (book.concepts, book.model, book.sensitive) == (['a "b"/c'] * 2, tiny.identity, True)
    assert book.entries[1].benign[3].tolist() == [7, 8] and book.entries[1].editing.scales == (3, 3)


@pytest.mark.parametrize("concept", BUILD_OPTIONS)
def test_loading_and_saving_keeps_the_bytes(concept, tmp_path):
    Book.load(get_book_path(concept)).save(tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == get_book_path(concept).read_bytes()


def test_a_record_keeps_unknown_keys_and_settings_beyond_the_current_limits(tmp_path):
    header, arrays = read_container(get_book_path("church"), "book", FORMAT_VERSION)
    record = header["chapters"][0]["record"]
    record["note"] = {"nested": [1, None]}
    record["calibration"]["gate"]["curve"][0]["precision"] = 0.5
    record["calibration"]["asked"].update(gate=2.75, removed_setting=True)
    write_container(
        tmp_path / "book", "book", {key: header[key] for key in ("model", "bits", "chapters")}, arrays, FORMAT_VERSION
    )
    Book.load(tmp_path / "book").save(tmp_path / "copy")
    assert read_header(tmp_path / "copy")["chapters"] == header["chapters"]


@pytest.mark.parametrize("path", sorted(STORED.glob("book-*")), ids=lambda path: path.stem)
def test_every_stored_book_loads_without_loss(tiny, tmp_path, path):
    copy_path = tmp_path / "copy"
    Book.load(path).save(copy_path)
    Book.load(copy_path).save(copy_path)
    header, arrays = read_container(path, "book", FORMAT_VERSION)
    copy_header, copy_arrays = read_container(copy_path, "book", FORMAT_VERSION)
    [expected_entry], [copy_entry] = header["chapters"], copy_header["chapters"]
    has_retired_gate = header["format_version"] < 3
    if has_retired_gate:
        expected_entry["retired_gate"] = expected_entry.pop("gate")
    assert {key: copy_entry[key] for key in expected_entry} == expected_entry
    assert (copy_header["model"], copy_header["bits"]) == (header["model"], header["bits"])
    assert copy_arrays.keys() == arrays.keys()
    assert all(np.array_equal(copy_arrays[name], array) for name, array in arrays.items())
    assert len(tiny.generate(["a rusty robot", "a tree"], method=SaCo(Book.load(path), calibrated=True))) == 2
    if has_retired_gate:
        with pytest.raises(SacoError, match=f"earlier release.*saco book calibrate .*{path.stem}.* --model tiny"):
            Rewind(Book.load(path))


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("book-2-calibrate-3", lambda header: header["chapters"][0]["gate"].update(threshold=9), "checksum"),
        ("book-2-calibrate-3", lambda header: header["chapters"][0].update(sensitive=True), "checksum"),
        ("book-2-calibrate-3", lambda header: header.update(format_version=1), "checksum"),
        ("book-2-calibrate-3", lambda header: header.update(format_version="2"), "format_version is '2'"),
        ("book-2-calibrate-3", lambda header: header.update(format_version=FORMAT_VERSION + 1), "Upgrade SaCo"),
        ("book-1", lambda header: header["chapters"][0]["gate"].update(threshold=99), "was altered"),
    ],
)
def test_an_edited_header_is_rejected(tmp_path, name, edit, message):
    source = STORED / f"{name}.safetensors"
    header = read_header(source)
    edit(header)
    save_file(load_file(source), tmp_path / "book", {"saco": json.dumps(header)})
    with pytest.raises(SacoError, match=message):
        Book.load(tmp_path / "book")


def test_truncated_reversed_and_newer_files_are_rejected(book_path):
    content, arrays, header = book_path.read_bytes(), load_file(book_path), read_header(book_path)
    reversed_arrays = arrays | {"0.harmful.3": arrays["0.benign.3"], "0.benign.3": arrays["0.harmful.3"]}
    for message, corrupt_file in {
        "truncated": lambda: book_path.write_bytes(content[:-5]),
        "checksum": lambda: save_file(reversed_arrays, book_path, {"saco": json.dumps(header)}),
        "Upgrade": lambda: save_file(arrays, book_path, {"saco": json.dumps(header | {"format_version": 99})}),
        "not a SaCo book": lambda: save_file(arrays, book_path),
    }.items():
        corrupt_file()
        with pytest.raises(SacoError, match=message):
            Book.load(book_path)


def test_a_book_of_another_model_is_rejected(book_path, tmp_path):
    other_model = saco.load(write_model(tmp_path / "other", salt="other"))
    with pytest.raises(SacoError, match="with the model tiny@"):
        other_model.generate(["a robot"], method=SaCo(Book.load(book_path)))
    with pytest.raises(SacoError, match="different models"):
        Book.merge([Book.load(book_path), Book.from_tokens({3: make_tokens([1], 16)}, model=other_model.identity)])


def test_the_bound_and_threshold_of_a_merged_book_cover_all_its_gates(books):
    church, rusty, night = (books(concept).entries[0] for concept in ("church", "rusty", "night"))
    assert Book((church, rusty, night)).false_alarm_bound() == books("church").false_alarm_bound()

    def edit_calibration(entry, **changes):
        return replace(entry, record=replace(entry.record, calibration=replace(entry.record.calibration, **changes)))

    separate_splits = Book((church, edit_calibration(rusty, test_split_hash="other traffic")))
    assert separate_splits.false_alarm_bound()[0] > 0.06
    distinct_errors = Book(
        (edit_calibration(church, false_positive_seeds=(1,)), edit_calibration(rusty, false_positive_seeds=(2,)))
    )
    assert distinct_errors.false_alarm_bound()[0] > 0.05
    assert "over the budget" in format_validation_summary(distinct_errors)
    high_threshold = replace(church, gate=replace(church.gate, threshold=0.34))
    assert Book((high_threshold, rusty)).get_thresholds() == [0.34, 0.34]
