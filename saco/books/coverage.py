"""The generation settings that a book's bounds hold for."""

from saco.books.book import Book
from saco.books.record import Coverage
from saco.engine.model import Model

SETTING_NAMES = {  # by field of `Coverage`
    "cfg": "cfg",
    "tau": "tau",
    "top_p": "top_p",
    "top_k": "top_k",
    "size": "aspect ratio",
    "text_encoder": "text encoder",
}


def describe_coverage(model: Model) -> Coverage:
    sampler = model.sampler
    scale_settings = sampler.get_scale_settings(model.scale_count)
    return Coverage(
        cfg=tuple(settings.cfg for settings in scale_settings),
        tau=tuple(settings.tau for settings in scale_settings),
        top_p=sampler.top_p,
        top_k=sampler.top_k,
        size=model.size,
        text_encoder=model.backbone.text.compute_fingerprint(),
    )


def list_uncovered_settings(book: Book, model: Model) -> list[str]:
    """Return the names of the settings in which `model` differs from the calibration of any gate of `book`.

    A book before format 5 records no settings, so none of its gates adds a name.
    """
    calibrations = [entry.record.calibration for entry in book.entries if entry.gate]
    coverages = [calibration.coverage for calibration in calibrations if calibration and calibration.coverage]
    if not coverages:
        return []
    current = describe_coverage(model)
    return [
        name
        for field_name, name in SETTING_NAMES.items()
        if any(getattr(coverage, field_name) != getattr(current, field_name) for coverage in coverages)
    ]


def format_coverage_warning(book: Book, model: Model) -> str | None:
    if names := list_uncovered_settings(book, model):
        return f"The book was calibrated with another {' and '.join(names)}, so its bounds do not cover these images."
    return None
