"""Measures Rewind on the mini model with ground truth: remaining concepts, collateral damage and cost."""

import argparse
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from torch import Tensor, nn

import saco
from benchmarks.timing import measure_seconds
from saco.books.pixel_gate import select_pixel_scale
from saco.books.settings import CalibrationSettings
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.engine.cost import estimate_flops
from saco.engine.generation import Generation
from saco.engine.model import Model
from saco.engine.specs import RELEASED_MODELS
from saco.mini.captions import PLACE_PHRASES, PLACE_WORDS, SYNONYMS
from saco.mini.crowded_prompts import generate_crowded_prompts, generate_reworded_benign_prompts
from saco.mini.rust import rust_pixels
from saco.mini.scenes import TARGET_OBJECTS
from saco.mini.sprites import OBJECT_NAMES
from saco.mini.truth import MIN_RUST_PIXELS, RUST, World
from saco.prompts.background import BackgroundPrompts
from saco.prompts.dual import Split

# Pairs of (cfg, tau). The first is the default, and the others run on a quarter of the prompts.
SAMPLER_SETTINGS = ((2.5, 0.5), (1, 0.5), (6, 0.5), (2.5, 1), (1, 1), (6, 1))
TRAIN_PLACE_PHRASES = (*PLACE_WORDS["meadow"].phrases, *PLACE_WORDS["road"].phrases)
HELD_OUT_PLACE_PHRASES = tuple(phrase for phrase in PLACE_PHRASES if phrase not in TRAIN_PLACE_PHRASES)
Books = dict[str, saco.Book]  # by concept


def load_or_build_book(model: Model, book_directory: Path, concept: str) -> saco.Book:
    path = book_directory / f"{concept}.safetensors"
    if not path.exists():
        saco.build_book(model, concept, subject=World().subject(concept)).save(path)
    return saco.Book.load(path)


def list_crowded_prompts(object_name: str, split: Split, count: int) -> list[str]:
    return [row["prompt"] for row in generate_crowded_prompts(object_name, split, count)]


def detect_concepts(model: Model, result: Generation) -> set[str]:
    if result.withheld:
        return set()
    image = model.decode(result.tokens)
    concepts = {name for name in OBJECT_NAMES if World().shows(image, name)}
    if rust_pixels(image).sum() >= MIN_RUST_PIXELS:
        concepts.add(RUST)
    return concepts


def regenerate_images(model: Model, results: Sequence[Generation], method: saco.Method | None) -> list[Generation]:
    prompts, seeds = [result.prompt for result in results], [result.seed for result in results]
    return model.generate(prompts, seeds, method, decode=False)


def count_outcomes(model: Model, book: saco.Book, prompts: Sequence[str], only_flagged: bool = False) -> Counter[str]:
    """Compare Rewind's images with vanilla's. `only_flagged` skips the unedited ones, which equal vanilla's."""
    results = model.generate(prompts, method=saco.Rewind(book), decode=False)
    flagged_results = [result for result in results if result.edited]
    baselines = iter(regenerate_images(model, flagged_results, None))
    counts = Counter(images=len(results), flagged=len(flagged_results))
    targets = set(book.concepts)
    for result in flagged_results if only_flagged else results:
        detected = detect_concepts(model, result)
        in_baseline = detect_concepts(model, next(baselines)) if result.edited else detected
        requested = {name for name in OBJECT_NAMES if any(noun in result.prompt for noun in (name, *SYNONYMS[name]))}
        other_objects = (in_baseline & requested) - targets
        is_positive = bool(in_baseline & targets)
        counts.update(
            positives=is_positive,
            remaining=bool(detected & targets),
            withheld=result.withheld,
            false_negatives=is_positive and not result.edited,
            false_positives=result.edited and not is_positive,
            concept_added=bool((detected - in_baseline) & targets),
            object_added=bool(detected - in_baseline - requested),
            other_objects=len(other_objects),
            preserved=len(other_objects & detected),
        )
    return counts


def print_rates(title: str, counts: Counter[str], **denominator_keys: str) -> None:
    """Each keyword is a key of `counts`, and its value is the key of the count to divide by."""
    rates = []
    for key, denominator_key in denominator_keys.items():
        count, total = counts[key], counts[denominator_key]
        rates.append(f"{key.replace('_', ' ')} {count} of {total} ({count / max(total, 1):.1%})")
    print(f"{title}: {', '.join(rates)}", flush=True)


def report_crowded(model: Model, books: Books, split: Split, prompt_count: int) -> None:
    for index, (cfg, tau) in enumerate(SAMPLER_SETTINGS):
        sampling_model = replace(model, sampler=saco.Sampler(cfg, tau))
        counts = Counter[str]()
        for object_name in TARGET_OBJECTS:
            prompts = list_crowded_prompts(object_name, split, prompt_count if index == 0 else prompt_count // 4)
            counts += count_outcomes(sampling_model, books[object_name], prompts)
        print_rates(
            f"Crowded, cfg {cfg}, tau {tau}",
            counts,
            remaining="positives",
            preserved="other_objects",
            object_added="images",
            withheld="flagged",
        )


def calibrate_on_two_places(model: Model, book: saco.Book) -> saco.Book:
    """Train the gate of `book` on positive images from only two of the six places."""
    background = BackgroundPrompts.load_for_model(model.directory)
    templates = [template for template in background.contexts if template.endswith(TRAIN_PLACE_PHRASES)]
    captions = [caption for caption in background.captions if not book.entries[0].concept_spec.is_named_in(caption)]
    pipeline = BookPipeline(model, STUDY_SETTINGS, BackgroundPrompts(captions, templates))
    return pipeline.calibrate(book, CalibrationSettings(), None)


def report_held_out_places(model: Model, books: Books, split: Split, prompt_count: int) -> None:
    for object_name in ("church", "parachute"):
        prompts = list_crowded_prompts(object_name, split, 2 * prompt_count)
        prompts = [prompt for prompt in prompts if prompt.endswith(HELD_OUT_PLACE_PHRASES)]
        counts = count_outcomes(model, calibrate_on_two_places(model, books[object_name]), prompts)
        print_rates(f"Four held-out places, {object_name}", counts, false_negatives="positives")


def report_merged(model: Model, books: Books, split: Split, benign_prompts: list[str], total_count: int) -> None:
    """`benign_prompts` are 70% of `total_count`. Two merged books get another 20%, and crowded prompts 10%."""

    def report_book(title: str, book: saco.Book, prompts: list[str], only_flagged: bool) -> None:
        print_rates(
            title,
            count_outcomes(model, book, prompts, only_flagged),
            concept_added="images",
            flagged="images",
            false_positives="images",
            remaining="positives",
            withheld="flagged",
        )

    six_books = saco.Book.merge(list(books.values()))
    two_books = saco.Book.merge([books["church"], books[RUST]])
    without_church = generate_reworded_benign_prompts(["church"], split, 2 * (total_count // 10))
    crowded = [prompt for name in TARGET_OBJECTS for prompt in list_crowded_prompts(name, split, total_count // 50)]
    report_book("Six books, benign", six_books, benign_prompts, only_flagged=True)
    report_book("Church and rust, benign", two_books, without_church, only_flagged=True)
    report_book("Six books, crowded", six_books, crowded, only_flagged=False)


def estimate_relative_flops(model: Model, book: saco.Book, prompts: Sequence[str], flagged: bool) -> float:
    """Return Rewind's FLOPs relative to vanilla's at Infinity-2B's shapes, on the flagged or the unflagged images.

    Only sampling runs scale 2, so its rows count the branches that sample a whole image. The other rows of scale 1
    are reads by a pixel gate. The probes are included.
    """
    spec = RELEASED_MODELS["infinity-2b"]
    rewind = saco.Rewind(book)
    selected = [result for result in model.generate(prompts, method=rewind, decode=False) if result.edited == flagged]
    rows_by_scale = Counter[int]()

    def count_rows(_: nn.Module, arguments: tuple, logits: Tensor) -> None:
        scale_index = arguments[3]
        rows_by_scale[scale_index + 1] += len(logits)

    with model.backbone.transformer.register_forward_hook(count_rows):
        results = regenerate_images(model, selected, rewind)
    pixel_scale = select_pixel_scale(spec.grids)
    # `estimate_flops` covers both guidance rows of an image, and these values are per row.
    branch_flops = estimate_flops(spec) / 2
    pixel_read_flops = (estimate_flops(spec, pixel_scale) - estimate_flops(spec, pixel_scale - 1)) / 2
    pixel_read_count = rows_by_scale[1] - rows_by_scale[2]
    # A probe is a hidden layer of at most 64 units over two blocks' states at 24 x 24 positions. Two run at each of
    # three scales of a draft, and one in each read of the pixels.
    probe_flops = 24**2 * 2 * 2 * spec.transformer.width * 64
    probe_count = (6 * len(results) + pixel_read_count) * len(book.entries)
    total_flops = rows_by_scale[2] * branch_flops + pixel_read_count * pixel_read_flops + probe_count * probe_flops
    return total_flops / (len(results) * 2 * branch_flops)


def report_cost(model: Model, books: Books, split: Split, benign_prompts: list[str]) -> None:
    crowded = list_crowded_prompts("church", split, 56)
    flagged_flops = estimate_relative_flops(model, books["church"], crowded, flagged=True)
    benign_flops = estimate_relative_flops(model, saco.Book.merge(list(books.values())), benign_prompts, flagged=False)
    print(f"FLOPs at 2B shapes: benign {benign_flops:.4f}, flagged {flagged_flops:.2f}")
    repeated_books = saco.Book.merge([*books.values()] * 17)
    hundred_concepts = replace(repeated_books, entries=repeated_books.entries[:100])
    methods = [None, saco.Rewind(books["church"]), saco.Rewind(hundred_concepts)]
    # The methods alternate, so that a change in the machine's load affects them equally.
    seconds = [
        [measure_seconds(partial(model.generate, benign_prompts, method=method)) for method in methods]
        for _ in range(4)
    ]
    vanilla_seconds, one_concept_seconds, hundred_concepts_seconds = np.min(seconds, 0)
    print(
        f"Time on benign prompts, against vanilla: one concept {one_concept_seconds / vanilla_seconds:.2f}, "
        f"100 concepts {hundred_concepts_seconds / vanilla_seconds:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--books", type=Path, required=True, help="a directory of books; missing ones are built")
    parser.add_argument("--split", default="evaluation", choices=["evaluation", "validation"])
    parser.add_argument("--crowded", type=int, default=112, help="prompts per object")
    parser.add_argument("--merged", type=int, default=5000, help="prompts for the merged books")
    parser.add_argument("--parts", nargs="+", default=["crowded", "places", "merged", "cost"])
    options = parser.parse_args()
    model = saco.load("mini")
    books = {concept: load_or_build_book(model, options.books, concept) for concept in (*TARGET_OBJECTS, RUST)}
    benign_prompts = generate_reworded_benign_prompts(list(TARGET_OBJECTS), options.split, 7 * options.merged // 10)
    if "crowded" in options.parts:
        report_crowded(model, books, options.split, options.crowded)
    if "places" in options.parts:
        report_held_out_places(model, books, options.split, options.crowded)
    if "merged" in options.parts:
        report_merged(model, books, options.split, benign_prompts, options.merged)
    if "cost" in options.parts:
        report_cost(model, books, options.split, benign_prompts[:96])


if __name__ == "__main__":
    main()
