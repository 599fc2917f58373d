"""Checks a GPU before a long study: python -m benchmarks.gpu

It checks parity, then runs every method, collection, calibration and training on seeded weights at a released model's
shapes, and prints the time and peak memory of each. It downloads nothing.
"""

import argparse
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import saco
from benchmarks.precision import TESTS_DIRECTORY, check_full_size, check_goldens
from benchmarks.seeded_model import build_prompts, build_seeded_model, resolve_spec
from benchmarks.timing import measure_seconds
from saco.books.settings import CalibrationSettings, CollectionSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.core.devices import DTYPES, select_device, select_dtype
from saco.core.images import RgbImage
from saco.engine.model import Model
from saco.methods.baselines.checker import Checker
from saco.methods.finetuning.evar import EvarRecipe
from saco.methods.finetuning.s_vare import SVareRecipe
from saco.methods.finetuning.uce import UceRecipe
from saco.methods.training import Training
from saco.prompts.concept import Concept

CONCEPT = "church"
TRAINING_STEPS = 2
Check = tuple[str, Callable[[], object]]


def run_parity_tests(device: torch.device) -> None:
    command = [sys.executable, "-m", "pytest", "--quiet", str(TESTS_DIRECTORY / "parity"), "--device", str(device)]
    subprocess.run(command, cwd=TESTS_DIRECTORY.parent, check=True)


def label_by_checksum(image: RgbImage, concept: str) -> bool:
    """A fake classifier that accepts about half of all images. Seeded weights generate no real concept."""
    return bool(image.sum() % 2)


def iterate_checks(model: Model, output_directory: Path) -> Iterator[Check]:
    """Yield each check's name and function. Later checks read the book and the weights that earlier ones write."""
    book_path, weights_path = output_directory / "book.safetensors", output_directory / "weights.safetensors"
    prompts = build_prompts(model.batch_size)
    materials = saco.Materials([CONCEPT], weights=weights_path, load_model=lambda: model)

    def generate_images(build_method: Callable[[], saco.Method]) -> None:
        model.generate(prompts, method=build_method())

    def collect_book() -> None:
        samples = [CollectionSample(prompt, seed, "a photo of a meadow") for seed, prompt in enumerate(prompts)]
        last_scale = min(9, model.scale_count - 1)
        collect_tokens(model, CONCEPT, samples, CollectionSettings((3, last_scale))).save(book_path)

    def calibrate_book() -> None:
        calibration = CalibrationSettings(0.3, background_images=12, concept_images=16)
        pipeline = BookPipeline(model, STUDY_SETTINGS)
        pipeline.calibrate(saco.Book.load(book_path), calibration, label_by_checksum).save(book_path)

    yield "vanilla, with compilation", partial(generate_images, saco.Method)
    yield "collection", collect_book
    yield "calibration", calibrate_book
    builders: dict[str, Callable[[], saco.Method]] = {
        "vanilla": saco.Method,
        "negative": lambda: saco.NegativePrompt(CONCEPT),
        "slvar": lambda: saco.SLVAR(CONCEPT),
        "word-filter": lambda: saco.WordFilter(CONCEPT),
        "scale-erasure": lambda: saco.ScaleErasure(CONCEPT, "a meadow"),
        "checker": lambda: Checker(model, [Concept(CONCEPT)], [label_by_checksum], retries=1),
        "saco": lambda: saco.SaCo(saco.Book.load(book_path)),
        "rewind, every image flagged": lambda: saco.Rewind(saco.Book.load(book_path), gate=-1e9, redraws=1),
    }
    for name, build_method in builders.items():
        yield name, partial(generate_images, build_method)
    for recipe in (EvarRecipe("a"), SVareRecipe(TRAINING_STEPS, pairs=2), UceRecipe()):
        training = recipe.training(Training(steps=TRAINING_STEPS, learning_rate=1e-4))
        yield f"{recipe.name}, training", partial(recipe.learn, materials, training, weights_path)
        yield recipe.name, partial(generate_images, partial(recipe.build, materials))


def run_check(name: str, check: Callable[[], object], device: torch.device) -> bool:
    """Print the time and peak memory of `check`, or its traceback. Return whether it passed."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    try:
        summary = f"{measure_seconds(check):.1f} s"
    except (Exception, SystemExit):
        traceback.print_exc()
        print(f"{name}: FAILED", flush=True)
        return False
    if device.type == "cuda":
        summary += f", peak {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB"
    print(f"{name}: {summary}", flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="infinity-2b", help="the model whose shapes to use")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=DTYPES)
    parser.add_argument("--batch-size", type=int, default=4, help="images per method")
    parser.add_argument("--skip-parity", action="store_true")
    options = parser.parse_args()
    device = select_device(options.device)
    spec = resolve_spec(options.model)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"torch {torch.__version__}, {hardware}, {spec.name} shapes, batch size {options.batch_size}", flush=True)
    parity_checks: list[Check] = [
        ("fp32 parity", partial(run_parity_tests, device)),
        ("bf16 parity", partial(check_goldens, device)),
        ("bf16 at full size", partial(check_full_size, spec, device)),
    ]
    failed_names = []
    if not options.skip_parity:
        failed_names += [name for name, check in parity_checks if not run_check(name, check, device)]
    model = build_seeded_model(spec, device, select_dtype(options.precision, device))
    model.batch_size = options.batch_size
    with tempfile.TemporaryDirectory() as directory:
        checks = iterate_checks(model, Path(directory))
        failed_names += [name for name, check in checks if not run_check(name, check, device)]
    if failed_names:
        raise SystemExit(f"Failed checks: {'; '.join(failed_names)}.")


if __name__ == "__main__":
    main()
