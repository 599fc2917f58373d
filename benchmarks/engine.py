"""Checks and times the engine at a released model's shapes: python -m benchmarks.engine

It needs only torch, numpy, Pillow, safetensors and transformers, and no network access.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from runpy import run_path

import numpy as np
import torch

from benchmarks.precision import check_full_size, check_goldens
from benchmarks.seeded_model import build_prompts, build_seeded_model, resolve_spec
from benchmarks.timing import measure_seconds, time_call
from saco import Book, Method, Rewind, SaCo
from saco.books.gate import Gate, Probe
from saco.books.settings import CollectionSettings
from saco.calibration.activations import ActivationCollector
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pixel_training import HIDDEN_SIZE as PIXEL_PROBE_HIDDEN_SIZE
from saco.calibration.probe_training import IMAGE_PROBE_HIDDEN_SIZES, PROMPT_PROBE_HIDDEN_SIZE
from saco.core.devices import DTYPES, select_device, select_dtype
from saco.engine.hooks import HiddenStateKey
from saco.engine.loading import MAX_BATCH_SIZE, compute_memory_budget
from saco.engine.model import Model

PARTS = ["precision", "stages", "collection", "saco", "rewind"]
Workload = Callable[[list[str]], object]  # takes a batch of prompts
OfficialGenerator = Callable[[list[str], int | None], object]  # takes the prompts, and the last scale or None


def time_workload(model: Model, batch_size: int, name: str, workload: Workload, repeat_count: int) -> float:
    """Print and return the seconds per image of `workload`, after one call that warms it up."""
    model.batch_size = batch_size
    device = model.device
    run_batch = partial(workload, build_prompts(batch_size))
    cold_seconds = measure_seconds(run_batch)
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    warm_seconds = measure_seconds(run_batch, repeat_count)
    warmup_seconds = max(cold_seconds - warm_seconds, 0)
    summary = f"{warm_seconds / batch_size:.3f} s per image, {warmup_seconds:.1f} s to compile and warm up"
    if device.type == "cuda":
        summary += f", peak {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB with T5"
    print(f"{name}, batch {batch_size}: {summary}")
    return warm_seconds / batch_size


def time_official(generate: OfficialGenerator, batch_size: int, last_scale: int | None, repeat_count: int) -> float:
    """Print and return the official code's seconds per image, at `batch_size` or at the largest half that fits."""
    try:
        seconds = measure_seconds(partial(generate, build_prompts(batch_size), last_scale), 1 + repeat_count)
    except torch.OutOfMemoryError:
        if batch_size == 1:
            raise
    else:
        print(f"the official code, batch {batch_size}: {seconds / batch_size:.3f} s per image")
        return seconds / batch_size
    return time_official(generate, batch_size // 2, last_scale, repeat_count)


def build_generation_workload(model: Model, method: Method | None = None) -> Workload:
    return partial(model.generate, method=method)


def print_stage_times(model: Model, batch_size: int) -> None:
    """Time the text encoder, each scale and the decoder. Synchronising after each stage slightly inflates the sum."""
    drawing, text_seconds = time_call(partial(model.start, build_prompts(batch_size), range(batch_size)))
    stage_seconds = {"text": text_seconds}
    for height, width in model.grids:
        stage_seconds[f"{height}x{width}"] = measure_seconds(drawing.advance)
    stage_seconds["decoder"] = measure_seconds(lambda: list(map(model.decode_features, drawing.features)))
    summary = ", ".join(f"{stage} {1000 * seconds / batch_size:.1f}" for stage, seconds in stage_seconds.items())
    print(f"ms per image, batch {batch_size}: {summary}")


def build_seeded_book(model: Model, scale_range: tuple[int, int], entry_count: int) -> Book:
    """Return a book with `entry_count` random tokens at each scale of the inclusive `scale_range`."""
    rng = np.random.default_rng(0)
    shape = (entry_count, model.spec.transformer.bits)
    first_scale, last_scale = scale_range
    return Book.from_tokens(
        {scale: rng.random(shape, np.float32) < 0.5 for scale in range(first_scale, last_scale + 1)}
    )


def build_seeded_gates(model: Model, concept_count: int) -> Book:
    """Return a book with random probes of calibration's largest size, whose gates flag nothing."""
    collector = ActivationCollector(model)
    rng = np.random.default_rng(0)
    shape = model.spec.transformer

    def build_gate(keys: tuple[HiddenStateKey, ...], hidden_size: int, scales: tuple[int, ...]) -> Gate:
        hidden_weights = rng.random((hidden_size, len(keys) * shape.width + 1), np.float32)
        probe = Probe(keys, hidden_weights, rng.random(hidden_size + 1, np.float32))
        return Gate(probe, scales, (1e30,) * len(scales), (1.0,) * len(scales))

    [entry] = Book.from_tokens({1: np.zeros((1, shape.bits), bool)}, concept="church").entries
    entries = []
    for _ in range(concept_count):
        prompt_gate = build_gate(collector.prompt_probe_keys, PROMPT_PROBE_HIDDEN_SIZE, collector.scales)
        gate = build_gate(collector.image_probe_keys[0], max(IMAGE_PROBE_HIDDEN_SIZES), collector.scales)
        pixel_gate = build_gate(collector.image_probe_keys[0], PIXEL_PROBE_HIDDEN_SIZE, (collector.pixel_scale,))
        entries.append(replace(entry, gate=replace(gate, prompt_gate=prompt_gate, pixel_gate=pixel_gate)))
    return Book(tuple(entries))


def run_benchmark(options: argparse.Namespace) -> None:
    device = select_device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    dtype = select_dtype(options.precision, device)
    print(f"torch {torch.__version__}, {hardware}, {dtype}")
    if "precision" in options.parts:
        check_goldens(device)
    spec = resolve_spec(options.model)
    model, load_seconds = time_call(partial(build_seeded_model, spec, device, dtype))
    print(f"{spec.name} with random weights: {load_seconds:.1f} s to load")

    memory_budget = compute_memory_budget(spec, model.backbone.transformer)
    default_model = replace(model, batch_size=MAX_BATCH_SIZE, memory_budget=memory_budget)
    max_batch_size = default_model.compute_batch_size()
    vanilla_seconds = {
        batch_size: time_workload(
            model, batch_size, "text to pixels", build_generation_workload(model), options.repeats
        )
        for batch_size in options.batches or sorted({1, max_batch_size})
    }
    best_batch_size = min(vanilla_seconds, key=lambda batch_size: vanilla_seconds[batch_size])
    if "stages" in options.parts:
        for batch_size in vanilla_seconds:
            print_stage_times(model, batch_size)

    def print_overhead(method_name: str, size_description: str, method: Method) -> None:
        workload = build_generation_workload(model, method)
        seconds = time_workload(model, best_batch_size, f"{method_name}, {size_description}", workload, options.repeats)
        print(f"{method_name} against vanilla: {seconds / vanilla_seconds[best_batch_size] - 1:+.1%}")

    last_scale = min(9, len(spec.grids) - 1)
    if "saco" in options.parts:
        book = build_seeded_book(model, (3, last_scale), options.entries)
        print_overhead("SaCo", f"{options.entries:,} entries per scale", SaCo(book))
    if "rewind" in options.parts:
        print_overhead("Rewind", f"{options.concepts} concepts", Rewind(build_seeded_gates(model, options.concepts)))

    official = run_path(options.official)["build"](model) if options.official else None
    if official:
        references = {size: time_official(official, size, None, options.repeats) for size in vanilla_seconds}
        for batch_size, seconds in vanilla_seconds.items():
            print(f"batch {batch_size} against the official code: {references[batch_size] / seconds:.2f}x")

    def collect_book(prompts: list[str]) -> Book:
        samples = [CollectionSample(prompt, seed) for seed, prompt in enumerate(prompts)]
        return collect_tokens(model, "church", samples, CollectionSettings((3, last_scale)))

    if "collection" in options.parts:
        batch_size = max(options.batches or [default_model.compute_batch_size(last_scale=last_scale)])
        seconds = time_workload(model, batch_size, f"collection to scale {last_scale}", collect_book, options.repeats)
        if official:
            reference = time_official(official, batch_size, last_scale, options.repeats)
            print(f"collection against the official loop stopped there: {reference / seconds:.2f}x")
    if "precision" in options.parts:  # this runs last, so that the timings above include compilation
        check_full_size(spec, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="infinity-2b", help="the model whose shapes to use")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=DTYPES)
    parser.add_argument("--batches", type=int, nargs="+", help="batch sizes; default: 1 and the largest that fits")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="what to run besides text to pixels")
    parser.add_argument("--entries", type=int, default=1_000_000, help="tokens per scale in SaCo's book")
    parser.add_argument("--concepts", type=int, default=100, help="gates in Rewind's book")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument(
        "--official", metavar="FILE", help="defines build(model), which returns generate(prompts, last_scale or None)"
    )
    run_benchmark(parser.parse_args())


if __name__ == "__main__":
    main()
