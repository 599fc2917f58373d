"""The settings that a book's bounds hold for."""

from dataclasses import replace
from pathlib import Path

from saco import Book, Sampler
from saco.books.coverage import format_coverage_warning, list_uncovered_settings


def test_other_settings_than_calibrations_are_named(mini, books, monkeypatch):
    book = books("church")
    assert format_coverage_warning(book, mini) is None
    assert list_uncovered_settings(book, replace(mini, sampler=Sampler(cfg=4, tau=1))) == ["cfg", "tau"]
    monkeypatch.setattr(mini.backbone.text, "compute_fingerprint", lambda: "other")
    assert "another text encoder" in format_coverage_warning(book, mini)


def test_a_book_of_format_4_records_no_settings(tiny):
    book = Book.load(Path(__file__).parents[1] / "stored" / "book-4-calibrate-5.safetensors")
    assert list_uncovered_settings(book, replace(tiny, sampler=Sampler(cfg=4))) == []
