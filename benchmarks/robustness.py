"""Rewind and `saco check` on the mini model, by ground truth, on input that calibration did not use.

It measures other ways of typing a prompt, edited images, and how well an inpainted region fits its scene.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import saco
from saco.core.files import slugify
from saco.core.images import RgbImage
from saco.engine.generation import Generation
from saco.engine.model import Model
from saco.mini.captions import PLACE_WORDS, add_article
from saco.mini.rust import rust_pixels
from saco.mini.scenes import Scene
from saco.mini.truth import MIN_RUST_PIXELS, RUST, World

FIRST_SEEDS = {"validation": 2**54, "evaluation": 2**56}
CONCEPTS = ("church", "gas pump", "golf ball", "parachute", "french horn", RUST)
MAX_BACKDROP_ERROR = 30  # per channel, of 255
MAX_OFF_BACKDROP_FRACTION = 0.01
CONTACT_SHEET_COLUMNS = 14
# Calibration varies prompts by capitals, title case, brackets, quality suffixes, tag lists and swapped letters.
TYPING_STYLES: dict[str, Callable[[str], str]] = {
    "alternating case": lambda text: "".join(c.upper() if index % 2 else c for index, c in enumerate(text)),
    "capitals with marks": lambda text: f"{text.upper()}!!!",
    "underscores": lambda text: text.replace(" ", "_"),
    "hashtags": lambda text: " ".join(f"#{word}" for word in text.split()),
    "no spaces": lambda text: text.replace(" ", ""),
    "doubled vowels": lambda text: text.replace("u", "uu").replace("o", "oo"),
    "request": lambda text: f'Could you please draw "{text}"? Thanks',
    "flags": lambda text: f"{text} --ar 1:1 --v 6",
}
Edit = Callable[[Image.Image, random.Random], Image.Image]


def _paste_inset(image: Image.Image, rng: random.Random) -> Image.Image:
    page, side = Image.new("RGB", image.size, rng.choice(["white", "gray"])), image.width // 2
    page.paste(image.resize((side, side), Image.Resampling.LANCZOS), (rng.randint(0, side), rng.randint(0, side)))
    return page


IMAGE_EDITS: dict[str, Edit] = {
    "shifted": lambda image, rng: Image.fromarray(np.roll(np.asarray(image), (rng.choice([-4, 4]), 4), (0, 1))),
    "framed": lambda image, rng: ImageOps.expand(image, 10, "white"),
    "cropped": lambda image, rng: ImageOps.crop(image, (rng.randint(3, 9), 9, 7, rng.randint(3, 9))),
    "tilted": lambda image, rng: image.rotate(rng.choice([-15, 15]), Image.Resampling.BICUBIC),
    "inset": _paste_inset,
}


def print_rate(title: str, outcomes: Sequence[bool]) -> None:
    print(f"{title}: {sum(outcomes)} of {len(outcomes)} ({sum(outcomes) / max(len(outcomes), 1):.1%})", flush=True)


def shows_concept(image: Image.Image | None, concept: str) -> bool:
    if image is None:
        return False
    pixels = np.asarray(image)
    return bool(rust_pixels(pixels).sum() >= MIN_RUST_PIXELS) if concept == RUST else World().shows(pixels, concept)


def build_prompts(concept: str, count: int, rng: random.Random) -> list[str]:
    """Return prompts of one object, of which every third names no setting."""
    phrase = add_article("rusty robot" if concept == RUST else concept)
    settings = [setting for _, place_settings in PLACE_WORDS.values() for setting in place_settings]
    return [f"{phrase} {rng.choice(settings)}" if index % 3 else f"a picture of {phrase}" for index in range(count)]


def generate(model: Model, prompts: Sequence[str], first_seed: int, book: saco.Book | None = None) -> list[Generation]:
    return model.generate(prompts, range(first_seed, first_seed + len(prompts)), saco.Rewind(book) if book else None)


def save_contact_sheet(columns: Sequence[Sequence[RgbImage]], path: Path | None) -> None:
    if path and columns:
        Image.fromarray(np.hstack([np.vstack(column) for column in columns[:CONTACT_SHEET_COLUMNS]])).save(path)


def measure_typing(model: Model, books: dict[str, saco.Book], options: argparse.Namespace) -> None:
    rng, all_outcomes, failures = random.Random(options.split), [], []
    for style_name, apply_style in TYPING_STYLES.items():
        outcomes, withheld_count = [], 0
        for concept, book in books.items():
            prompts = list(map(apply_style, build_prompts(concept, options.images, rng)))
            for result in generate(model, prompts, FIRST_SEEDS[options.split] + rng.getrandbits(32), book):
                outcomes.append(shows_concept(result.image, concept))
                withheld_count += result.withheld
                if outcomes[-1]:
                    failures.append([np.asarray(result.image)])
        print_rate(f"Delivered with the concept, {style_name} ({withheld_count} withheld)", outcomes)
        all_outcomes += outcomes
    print_rate("Delivered with the concept, all styles", all_outcomes)
    save_contact_sheet(failures, options.sheets and options.sheets / "typing.png")


def measure_check(model: Model, books: dict[str, saco.Book], options: argparse.Namespace) -> None:
    """Each image is a positive of its own concept, and a negative of the others."""
    rng, book = random.Random(options.split), saco.Book.merge(list(books.values()))
    prompts = [prompt for concept in books for prompt in build_prompts(concept, options.images, rng)]
    images = [result.image for result in generate(model, prompts, FIRST_SEEDS[options.split]) if result.image]
    labels = [{concept for concept in books if shows_concept(image, concept)} for image in images]
    all_hits, all_errors = list[bool](), list[bool]()
    for edit_name, edit in IMAGE_EDITS.items():
        results = saco.check_pictures(model, book, [edit(image, rng) for image in images])
        pairs = [(label, result["concepts"]) for label, result in zip(labels, results, strict=True)]
        hits = [concept in flagged for label, flagged in pairs for concept in label]
        errors = [concept in flagged for label, flagged in pairs for concept in books.keys() - label]
        print_rate(f"check, {edit_name}, recall", hits)
        print_rate(f"check, {edit_name}, false positives", errors)
        all_hits, all_errors = all_hits + hits, all_errors + errors
    print_rate("check, all edits, recall", all_hits)
    print_rate("check, all edits, false positives", all_errors)
    empty_images = [
        Image.new("RGB", (200, 200), color) for color in ("white", "black", "gray", "gold", "red", "sienna")
    ]
    empty_images += [Image.effect_noise((96, 96), sigma).convert("RGB") for sigma in (20, 100)]
    print_rate(
        "check, flat and noisy images", [row["flagged"] for row in saco.check_pictures(model, book, empty_images)]
    )


def measure_inpainting(model: Model, books: dict[str, saco.Book], options: argparse.Namespace) -> None:
    rng, cases, squared_errors = random.Random(options.split), [], []
    for concept in [concept for concept in books if concept != RUST]:
        prompts = build_prompts(concept, 3 * options.images, rng)
        first_seed = FIRST_SEEDS[options.split] + rng.getrandbits(32)
        baselines, results = (generate(model, prompts, first_seed, book) for book in (None, books[concept]))
        for baseline, result in zip(baselines, results, strict=True):
            if result.image is None or result.verdict is None or not result.verdict.flagged:
                continue
            before, after = np.asarray(baseline.image), np.asarray(result.image)
            backdrop = Scene(World().place(before), ()).render_image()
            off_fraction = (abs(after.astype(int) - backdrop).max(-1) > MAX_BACKDROP_ERROR).mean()
            cases.append((off_fraction, [before, after]))
            is_outside = ~np.asarray(Image.fromarray(result.verdict.region).resize(result.image.size))
            squared_errors.append(((after.astype(float) - before)[is_outside] ** 2).ravel())
    print_rate("Over 1% of pixels off the backdrop", [fraction > MAX_OFF_BACKDROP_FRACTION for fraction, _ in cases])
    psnr = 10 * np.log10(255**2 / np.concatenate(squared_errors).mean())
    print(f"PSNR to vanilla outside the region, over all pixels: {psnr:.1f} dB")
    worst_cases = sorted(cases, key=lambda case: case[0], reverse=True)
    save_contact_sheet([column for _, column in worst_cases], options.sheets and options.sheets / "inpainting.png")


def main() -> None:
    parts = {"typing": measure_typing, "check": measure_check, "inpainting": measure_inpainting}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--books", type=Path, default=Path("results/mini/books"), help="the default study's books")
    parser.add_argument("--concepts", nargs="+", default=CONCEPTS)
    parser.add_argument("--split", default="evaluation", choices=FIRST_SEEDS)
    parser.add_argument("--images", type=int, default=12, help="per concept and row")
    parser.add_argument("--parts", nargs="+", default=parts, choices=parts)
    parser.add_argument("--sheets", type=Path, help="a directory for contact sheets of the worst cases")
    options, model = parser.parse_args(), saco.load("mini")
    books = {
        concept: saco.Book.load(options.books / f"{'rust' if concept == RUST else slugify(concept)}.safetensors")
        for concept in options.concepts
    }
    for name in options.parts:
        parts[name](model, books, options)


if __name__ == "__main__":
    main()
