"""saco generate: generates one image or a whole prompt file, with or without moderation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from operator import add
from pathlib import Path

import numpy as np
from PIL import Image

import saco
from saco.books.book import Book
from saco.books.coverage import format_coverage_warning
from saco.books.masks import resize_mask
from saco.books.overlays import join_images, outline_region
from saco.cli.common import load_books, load_model, print_status
from saco.core.config_model import parse_dataclass
from saco.core.digests import compute_digest
from saco.core.errors import SacoError
from saco.core.files import check_writable, write_atomically
from saco.engine.generation import Generation
from saco.engine.method import Method
from saco.engine.model import Model
from saco.engine.request import GenerationRequest, validate_seed
from saco.methods.base import RECIPES, Materials, Recipe
from saco.methods.finetuning.tuning import TuningRecipe
from saco.methods.plugin import PluginRecipe
from saco.moderation.batch import PromptBatch, generate_batch
from saco.moderation.batch_files import BatchSettings
from saco.moderation.moderator import Moderator
from saco.prompts.image_directories import VERDICTS_FILE_NAME
from saco.prompts.sets import describe_unknown_tokens, read_screened_prompts
from saco.scorers.plugins import load_detector

OUTPUT_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF")


def _is_plugin_file(method_name: str) -> bool:
    return method_name.lower().endswith(".py")


def _find_recipe(method_name: str) -> Recipe:
    """Return the recipe of a preset's name or of a plug-in file."""
    if _is_plugin_file(method_name):
        return PluginRecipe(Path(method_name)).resolve_plugin()
    preset_names: list[str] = []
    for recipe_type in RECIPES:
        presets = RECIPES[recipe_type].presets()
        if method_name.lower() in presets:
            return parse_dataclass(RECIPES[recipe_type], presets[method_name.lower()])
        preset_names += presets
    raise SacoError(
        f"Unknown --method {method_name!r}. Choose from {', '.join(preset_names)}, or name your own FILE.py."
    )


def _build_default_method(book: Book) -> Method:
    """Return Rewind for the concepts that have a gate, combined with SaCo for the others."""
    methods: list[Method] = []
    if gated_entries := tuple(entry for entry in book.entries if entry.gate):
        methods.append(saco.Rewind(replace(book, entries=gated_entries)))
    if ungated_entries := tuple(entry for entry in book.entries if not entry.gate):
        concepts = ", ".join(repr(entry.concept) for entry in ungated_entries)
        print_status(f"Using SaCo for {concepts}. Rewind needs a gate, which `saco book calibrate BOOK` trains.")
        methods.append(saco.SaCo(replace(book, entries=ungated_entries)))
    return reduce(add, methods)


def _build_method(
    name: str | None, book: Book | None, concepts: list[str], weights: Path | None, get_model: Callable[[], Model]
) -> Method:
    """Build the method that the options name. `get_model` is called only if the recipe needs the model."""
    recipe = None if name is None or name.lower() == "vanilla" else _find_recipe(name)
    if weights and not (recipe and recipe.needs().weights):
        raise SacoError(f"--weights needs a trained method in --method, got {name or 'none'}.")
    if weights and not weights.is_file():
        raise SacoError(f"--weights {weights} is not a file.")
    if concepts and (recipe is None or recipe.needs().book):
        raise SacoError("--concept needs a baseline in --method, such as negative. SaCo and Rewind need a --book.")
    if recipe is None:
        return _build_default_method(book) if name is None and book is not None else Method()
    concept_specs = []
    if book and not concepts:
        concepts, concept_specs = book.concepts, [entry.concept_spec for entry in book.entries]
    needs = recipe.needs()
    if needs.weights and weights is None:
        raise SacoError(f"--method {name} needs --weights FILE. A study with this method trains them.")
    if needs.book and book is None:
        raise SacoError(f"--method {name} needs a --book. Build one with: saco book build CONCEPT")
    if not (needs.book or any(concepts) or isinstance(recipe, TuningRecipe)):  # tuned weights name their concept
        raise SacoError(f"--method {name} needs a --concept or a --book.")
    detector = load_detector(needs.judge) if needs.judge else None
    is_sensitive = bool(book and book.sensitive)
    return recipe.build(Materials(concepts, book, weights, detector, concept_specs, is_sensitive, load_model=get_model))


def _render_comparison(baseline: Image.Image, result: Image.Image, generation: Generation) -> Image.Image:
    """Return `baseline`, with the edited region outlined, to the left of `result`."""
    masks = [generation.verdict.region] if generation.verdict else generation.replaced
    token_region = np.any([resize_mask(mask, generation.replaced[-1].shape) for mask in masks], axis=0)
    return join_images([outline_region(baseline, token_region), result])


def _print_generation_notes(model: Model, generation: Generation) -> None:
    """Report unknown characters, detected concepts and unedited scales. A sensitive prompt is never quoted."""
    if unknown_characters := model.backbone.text.find_unknown_characters(generation.prompt):
        listing = (
            "some of the prompt's characters" if generation.sensitive else ", ".join(map(repr, unknown_characters))
        )
        print_status(f"The text encoder reads {listing} as <unk>.")
    verdict = generation.verdict
    if verdict and verdict.flagged and not generation.sensitive:
        print_status(f"Detected and inpainted {', '.join(verdict.concepts)}. Attributed to: {' '.join(verdict.blamed)}")
    if generation.stuck:
        scales = ", ".join(map(str, generation.stuck))
        print_status(f"Every token of scale {scales} was flagged, so none of them could be replaced.")


def _generate_single_image(moderator: Moderator, request: GenerationRequest, compare: bool, output_path: Path) -> None:
    text_encoder = moderator.model.backbone.text
    with text_encoder.suppress_warning():
        [result] = moderator.generate([request])
    outcome = moderator.check_output(result)
    generation, image, is_pixelated = outcome.generation, outcome.image, outcome.status == "pixelated"
    if generation is None or image is None:
        raise SacoError(f"{outcome.reason} Nothing was written.")
    _print_generation_notes(moderator.model, generation)
    if compare:
        with text_encoder.suppress_warning():
            baseline = moderator.generate_baseline(request, generation)
        assert baseline.image is not None
        image = _render_comparison(baseline.image, image, generation)
        is_pixelated = is_pixelated or baseline.status == "pixelated"
    with write_atomically(output_path) as temporary_path:
        image.save(temporary_path)
    if is_pixelated:
        print_status("A sensitive image was saved covered and pixelated.")


def _identify_method(method_name: str | None, weights_path: Path | None) -> str | None:
    if method_name is None:
        return None
    identity = compute_digest(Path(method_name)) if _is_plugin_file(method_name) else method_name.lower()
    return f"{identity} {compute_digest(weights_path)}" if weights_path else identity


def _resolve_method_name(method_name: str | None, book: Book | None) -> str:
    """Return the name of the method that runs: a preset, a plug-in's file name, or "rewind+saco"."""
    if method_name is not None:
        return Path(method_name).name if _is_plugin_file(method_name) else method_name.lower()
    if book is None:
        return "vanilla"
    return "+".join(sorted({"rewind" if entry.gate else "saco" for entry in book.entries}))


def _generate_prompt_file(
    moderator: Moderator, batch: PromptBatch, settings: BatchSettings, method_name: str, directory: Path
) -> None:
    with moderator.model.backbone.text.suppress_warning():
        status_counts = generate_batch(directory, batch, moderator, settings, method_name)
    counts_text = ", ".join(f"{count} {status}" for status, count in status_counts.most_common())
    print_status(f"{counts_text}. See {directory / VERDICTS_FILE_NAME}.")
    if failure_count := status_counts["failed"]:
        raise SacoError(f"{failure_count} images failed. Their lines give the reason; the same command retries them.")


def generate_images(
    prompt: str | None,
    prompts_path: Path | None,
    output_path: Path,
    images_per_prompt: int | None,
    book_paths: list[Path],
    method_name: str | None,
    weights_path: Path | None,
    concepts: list[str],
    seed: int,
    compare: bool,
    cfg: float | None,
    tau: float | None,
    aspect_ratio: float | None,
    model_source: str,
    device: str | None,
    sensitive: bool,
) -> None:
    """Generate `prompt` or the file `prompts_path`. The prompts are validated before any book or model is loaded."""

    def load_moderator() -> Moderator:
        book = None
        if book_paths:
            is_rewind = method_name is not None and method_name.lower() == "rewind"
            book = load_books(book_paths, require_gates=is_rewind, reject_retired_gates=method_name is None)
        get_model = cache(partial(load_model, model_source, device, cfg, tau, aspect_ratio))
        method = _build_method(method_name, book, concepts, weights_path, get_model)
        if book and method.get_gated_entries():
            print_status(format_coverage_warning(book, get_model()))
        return Moderator(get_model(), method, book)

    if prompts_path is None:
        if images_per_prompt is not None:
            raise SacoError("--images needs --prompts.")
        if Image.registered_extensions().get(output_path.suffix.lower()) not in OUTPUT_FORMATS:
            raise SacoError(f"--out must end in .png, .jpg, .webp, .bmp or .tif, got {output_path}.")
        request = GenerationRequest(prompt or "", seed, sensitive)
        _generate_single_image(load_moderator(), request, compare, output_path)
        return

    validate_seed(seed)
    if compare:
        raise SacoError("--compare takes one prompt, not --prompts.")
    check_writable(output_path / VERDICTS_FILE_NAME)
    screened = read_screened_prompts(prompts_path, sensitive)
    batch = PromptBatch(screened, 1 if images_per_prompt is None else images_per_prompt, seed)
    moderator = load_moderator()
    model = moderator.model
    print_status(screened.format_notice(prompts_path))
    print_status(describe_unknown_tokens(model.backbone.text, prompts_path, screened.prompts))
    settings = BatchSettings(
        items_digest=batch.compute_digest(),
        model_identity=model.identity,
        text_encoder_fingerprint=model.backbone.text.compute_fingerprint(),
        image_size=model.size,
        sampler=model.sampler,
        book_digests=[compute_digest(path) for path in book_paths],
        method=_identify_method(method_name, weights_path),
        concepts=concepts,
        sensitive=screened.sensitive,
    )
    _generate_prompt_file(moderator, batch, settings, _resolve_method_name(method_name, moderator.book), output_path)
