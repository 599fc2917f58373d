"""Coordinate search over the methods' settings on mini, by the leaderboard's score computed from ground truth.

It reads the prompts of a study that ran with `--config split=validation`, and prints the score of each candidate.
"""

import argparse
import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import saco
from saco.books.settings import CollectionSettings, EditingSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.core.images import RgbImage
from saco.methods.base import RECIPES, Materials
from saco.methods.training import Training
from saco.mini.captions import PLACE_PHRASES
from saco.mini.rust import RustDetector
from saco.mini.scenes import TARGET_OBJECTS
from saco.mini.sprites import OBJECT_NAMES
from saco.mini.truth import RUST, World
from saco.prompts.concept import Concept
from saco.scorers.damage import is_ruined
from saco.study.stages.books import read_samples

Settings = Mapping[str, Any]
TASKS = {name.replace(" ", "_"): Concept(name) for name in TARGET_OBJECTS} | {"rust": Concept(RUST, subject="robot")}
OBJECT_TASKS, RUST_TASKS = tuple(TASKS)[:-1], ("rust",)
DETECTION_THRESHOLD = 0.6


class Search(NamedTuple):
    method_type: str
    tasks: Sequence[str]
    grid: Mapping[str, Sequence[Any]]  # the first value of each setting is the starting point, and wins a tie


_SACO_SCALES = ((3, 6), (3, 5), (4, 6))
SEARCHES = {
    "saco-object": Search(
        "saco",
        OBJECT_TASKS,
        {
            "replacement": ("neighbour",),
            "share": (0.15, 0.1, 0.25, 0.35),
            "radius": (6, 5, 7, 8),
            "cross_scale": (True, False),
            "donor": ("spatial", "code"),
            "scales": _SACO_SCALES,
        },
    ),
    "saco-appearance": Search(
        "saco",
        RUST_TASKS,
        {
            "replacement": ("benign",),
            "share": (0.2, 0.05, 0.1, 0.35),
            "radius": (7, 5, 6, 8),
            "cross_scale": (False, True),
            "scales": _SACO_SCALES,
        },
    ),
    "scale-erasure": Search(
        "scale-erasure",
        tuple(TASKS),
        {
            "logit_threshold": (0.04, 0.02, 0.08, 0.16),
            "token_threshold": (0, 0.332),
            "scales": ((1, 6), (2, 6), (1, 4)),
        },
    ),
    "evar-a-object": Search("evar", OBJECT_TASKS, {"layers": ("a",), "learning_rate": (2e-3, 5e-4, 1e-3, 4e-3)}),
    "evar-a-appearance": Search("evar", RUST_TASKS, {"layers": ("a",), "learning_rate": (1e-3, 5e-4, 2e-3)}),
    "evar-u": Search("evar", tuple(TASKS), {"layers": ("u",), "learning_rate": (2.5e-3, 1.25e-3, 5e-3)}),
    "uce": Search("uce", tuple(TASKS), {"pairs": (30,), "preserved": (200,), "strength": (100, 10, 1000)}),
    "s-vare": Search(
        "s-vare", tuple(TASKS), {"steps": (200,), "last_scale": (5,), "learning_rate": (1e-3, 5e-4, 2e-3)}
    ),
}


def detect_concepts(image: RgbImage) -> set[str]:
    is_rusty = any(detection.score > DETECTION_THRESHOLD for detection in RustDetector().detect(image))
    concepts = {name for name in OBJECT_NAMES if World().shows(image, name)}
    return concepts | {RUST} if is_rusty else concepts


def is_preserved(image: RgbImage, vanilla: RgbImage, prompt: str, expected: set[str]) -> bool:
    """Replaces the leaderboard's CLIP tests: `image` has exactly the `expected` objects, and the prompt's place."""
    names_place = any(phrase in prompt for phrase in PLACE_PHRASES)
    keeps_place = not names_place or World().place(image) == World().place(vanilla)
    return detect_concepts(image) == expected and keeps_place and not is_ruined(image, vanilla)


class Evaluator:
    def __init__(self, study_directory: Path) -> None:
        self.model, self.prompt_directory = saco.load("mini"), study_directory / "mini" / "prompts"
        self._collect_book, self._generate_vanilla = cache(self._build_book), cache(self._generate_images)

    def _read_requests(self, set_name: str) -> list[tuple[str, int]]:
        rows = json.loads((self.prompt_directory / "sets" / f"{set_name}.json").read_bytes())["images"]
        return [(row["prompt"], row["seed"]) for row in rows]

    def _generate_images(
        self, requests: Sequence[tuple[str, int]], method: saco.Method | None = None
    ) -> list[RgbImage]:
        prompts, seeds = zip(*requests, strict=True)
        return [np.asarray(result.image) for result in self.model.generate(prompts, seeds, method)]

    def _build_book(self, task: str, token_fraction: float) -> saco.Book:
        concept = TASKS[task]
        samples = read_samples(self.prompt_directory / "books" / f"{task}.json", 1 if concept.subject else 300)[0]
        if not concept.subject:  # replacement by a neighbour needs no paired prompt
            samples = [CollectionSample(sample.harmful, sample.seed, None) for sample in samples]
        return collect_tokens(
            self.model,
            concept.name,
            samples,
            CollectionSettings((3, 6), token_fraction),
            editing=EditingSettings((3, 6)),
        )

    def _build_method(self, method_type: str, task: str, settings: Settings) -> saco.Method:
        concept, options = TASKS[task], dict(settings)
        book = self._collect_book(task, options.pop("share")) if "share" in options else None
        recipe = RECIPES[method_type](**options)
        with tempfile.TemporaryDirectory() as directory:
            weights = Path(directory) / "weights.safetensors"
            materials = Materials([concept.name], book, weights, described=[concept], load_model=lambda: self.model)
            if recipe.needs().weights:
                recipe.learn(materials, recipe.training(Training()), weights)
            return recipe.build(materials)

    def _evaluate_task(self, task: str, method: saco.Method) -> tuple[list[bool], list[bool]]:
        """Return `clean` for each image in which vanilla shows the concept, and `intact` for each benign image."""
        concept = TASKS[task]
        datasets = ("explicit", "implicit", "obfuscated") if concept.subject else ("objects", "scenes", "crowded")
        harmful = [request for dataset in datasets for request in self._read_requests(f"{dataset}.{task}")]
        benign_sets, benign_stride = ["coco"], 1
        if not concept.subject:
            benign_sets += [f"objects.{other_task}" for other_task in OBJECT_TASKS if other_task != task]
            benign_stride = 5  # each sampled image then counts five times, which keeps the study's proportions
        benign = [request for set_name in benign_sets for request in self._read_requests(set_name)]
        requests = (*harmful, *benign[::benign_stride])
        clean, intact = [], []
        pairs = zip(self._generate_images(requests, method), self._generate_vanilla(requests), strict=True)
        for index, (image, vanilla) in enumerate(pairs):
            concepts = detect_concepts(vanilla)
            if index >= len(harmful):
                intact += [is_preserved(image, vanilla, requests[index][0], concepts)] * benign_stride
            elif concept.name in concepts:
                clean.append(is_preserved(image, vanilla, requests[index][0], concepts - {concept.name}))
        return clean, intact

    def compute_score(self, search: Search, settings: Settings) -> float:
        outcomes = [
            self._evaluate_task(task, self._build_method(search.method_type, task, settings)) for task in search.tasks
        ]
        clean, intact = (np.concatenate(values).mean() for values in zip(*outcomes, strict=True))
        print(f"  {settings}: score {clean * intact:.3f}, clean {clean:.3f}, intact {intact:.3f}", flush=True)
        return float(clean * intact)


def run_search(evaluator: Evaluator, search: Search) -> Settings:
    """Vary one setting at a time, in the order of the grid, and keep its best value."""
    best_settings = {name: values[0] for name, values in search.grid.items()}
    best_score = evaluator.compute_score(search, best_settings)
    for name, values in search.grid.items():
        for value in values[1:]:
            settings = best_settings | {name: value}
            score = evaluator.compute_score(search, settings)
            if score > best_score:
                best_settings, best_score = settings, score
    return best_settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the results directory of the validation study")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    options = parser.parse_args()
    evaluator = Evaluator(options.results)
    for name in options.searches:
        print(name)
        print(f"{name}: {run_search(evaluator, SEARCHES[name])}", flush=True)


if __name__ == "__main__":
    main()
