"""saco book: builds, calibrates, audits, merges and describes books."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

import saco
from saco.books.book import Book
from saco.books.settings import check_gate_threshold
from saco.calibration import pipeline
from saco.calibration.audit import audit_gates
from saco.calibration.trials import Trial
from saco.calibration.validation import format_validation_summary
from saco.censor import censor
from saco.cli.common import load_books, print_status
from saco.core.errors import SacoError
from saco.core.files import check_writable, slugify, write_atomically, write_text
from saco.engine.request import GenerationRequest
from saco.prompts.sets import assign_seeds, describe_unknown_tokens, read_screened_prompts
from saco.scorers.plugins import load_detector

AUDIT_FILE_NAME = "audit.json"
AUDIT_RATE_LABELS = {  # by key in audit.json
    "missed": "false negatives",
    "remains": "concept remains",
    "false_alarms": "false positives",
    "withheld": "withheld",
}


def _get_default_book_path(concept: str) -> Path:
    """Return CONCEPT.safetensors, or raise `SacoError` if it exists or cannot be written."""
    path = Path(f"{slugify(concept)}.safetensors")
    if path.exists():
        raise SacoError(f"{path} exists. Give --out another name, or this one to replace it.")
    check_writable(path)
    return path


def build_book(concept: str, output_path: Path | None, model_source: str, device: str | None, **options: Any) -> None:
    """`options` are the keyword arguments of `saco.build_book`."""
    # These checks precede loading the model.
    concept_spec = pipeline.parse_concept(
        concept, options["also"], options["subject"], options["style"], options["sensitive"]
    )
    if options["gate"] is not None:
        check_gate_threshold(options["gate"])
    if output_path is None:
        _get_default_book_path(concept_spec.name)
    book = pipeline.build_book(saco.load(model_source, device=device), concept, **options)
    output_path = output_path or _get_default_book_path(concept_spec.name)  # a concurrent build may have created it
    book.save(output_path)
    if not options["no_calibration"]:
        print_status(format_validation_summary(book))
    print(output_path)


def calibrate_book(
    book_path: Path, output_path: Path | None, model_source: str, device: str | None, **options: Any
) -> None:
    """`options` are the keyword arguments of `saco.calibrate_book`."""
    book, output_path = Book.load(book_path), output_path or book_path
    check_writable(output_path)
    calibrated_book = pipeline.calibrate_book(saco.load(model_source, device=device), book, **options)
    calibrated_book.save(output_path)
    print_status(format_validation_summary(calibrated_book))
    print(output_path)


def _print_audit_rates(report: Mapping[str, Any]) -> None:
    for key, label in AUDIT_RATE_LABELS.items():
        rate = report[key]
        interval = f" ({rate['low']:.1%} to {rate['high']:.1%})" if rate["of"] else ""
        print(f"{label:17}{rate['count']} of {rate['of']}{interval}")


def audit_book(
    book_path: Path,
    prompts_path: Path,
    output_directory: Path | None,
    images_per_prompt: int,
    judge: str | None,
    model_source: str,
    device: str | None,
    sensitive: bool,
) -> None:
    """Print the book's error rates on `prompts_path`, and save audit.json and each failure's image."""
    book = load_books([book_path], require_gates=True)
    screened = read_screened_prompts(prompts_path, sensitive or book.sensitive)
    print_status(screened.format_notice(prompts_path))
    seeded_prompts = assign_seeds(screened.prompts, images_per_prompt)
    directory = output_directory or Path(f"{book_path.stem}-audit")
    if directory.is_file() or any(directory.glob("*")):
        raise SacoError(f"{directory} is not an empty directory. Give --out another name.")
    check_writable(directory / AUDIT_FILE_NAME)
    model = saco.load(model_source, device=device)
    print_status(describe_unknown_tokens(model.backbone.text, prompts_path, screened.prompts))
    detectors = [load_detector(name) for name in model.spec.detectors]
    failures = []

    def save_failure(request_index: int, trial: Trial, fault: str) -> None:
        """Save the delivered image if the concept is left in it, and otherwise the vanilla image."""
        prompt, seed = seeded_prompts[request_index]
        generation = trial.vanilla if trial.vanilla and fault != "left" else trial.result
        image, _ = censor(Image.fromarray(model.decode(generation.tokens)), generation.sensitive, detectors)
        file_name = f"{fault}-row{prompt.row}-seed{seed}.png"
        with write_atomically(directory / file_name) as temporary_path:
            image.save(temporary_path)
        prompt_field = {} if screened.sensitive else {"prompt": prompt.text}
        failures.append({"fault": fault, "row": prompt.row, **prompt_field, "seed": seed, "picture": file_name})

    requests = [GenerationRequest(prompt.text, seed, screened.sensitive) for prompt, seed in seeded_prompts]
    with model.backbone.text.suppress_warning():
        report = audit_gates(model, book, requests, judge, save_failure)
    write_text(directory / AUDIT_FILE_NAME, json.dumps(report | {"failures": failures}, indent=1) + "\n")
    _print_audit_rates(report)
    judges = ", ".join(report["judges"])
    print(f"Confidence intervals are 95%, by the judge {judges}. {directory} has {len(failures)} failures.")


def merge_books(book_paths: list[Path], output_path: Path) -> None:
    book = load_books(book_paths)
    book.save(output_path)
    if all(entry.gate for entry in book.entries):
        print_status(format_validation_summary(book))


def describe_book(book_path: Path) -> None:
    """Print a summary on a terminal, and all of the book's metadata as JSON elsewhere."""
    book = Book.load(book_path)
    if not sys.stdout.isatty():
        print(json.dumps(book.describe(), indent=2))
        return
    print(book.format_summary())
    if all(entry.gate for entry in book.entries):
        print(format_validation_summary(book))
    print("For all metadata as JSON, pipe this command or redirect it to a file.")
