"""Generates the manual's two figures from finished studies: python docs/make_figures.py MINI_BOOKS WIDE_BOOKS"""

import argparse
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import saco

DOCS_DIRECTORY = Path(__file__).parent
# From each prompt to the task whose book moderates it. A prompt's seed is its index.
WIDE_PROMPTS = {
    "a church next to a castle on the beach": "church",
    "a wedding in the snow": "church",
    "un coche y un tractor en un prado": "car",
    "a fox on the beach as an antique photograph": "sepia",
    "a bus at sunset": "car",
}
MINI_PROMPTS = {
    "a golf ball and a church at night": "church",
    "a small french horn on the beach": "french_horn",
    "a car in the snow": "parachute",
    "a tree and a rusty robot at dusk": "rust",
    "an image of a gas pump": "gas_pump",
}
MethodBuilders = Mapping[str, Callable[[saco.Book], saco.Method]]


def save_figure(
    model_name: str, book_directory: Path, prompts: Mapping[str, str], methods: MethodBuilders, file_name: str
) -> None:
    """Plot one column per prompt, and one row per method below vanilla. Vanilla has the last method's region."""
    model, row_count = saco.load(model_name), 1 + len(methods)
    figure, axes = plt.subplots(row_count, len(prompts), figsize=(8.2, 0.6 + 1.6 * row_count), layout="constrained")
    for seed, ((prompt, task), column) in enumerate(zip(prompts.items(), axes.T, strict=True)):
        book = saco.Book.load(book_directory / f"{task}.safetensors")
        for method, axis in zip([None, *(build(book) for build in methods.values())], column, strict=True):
            [result] = model.generate([prompt], [seed], method)
            axis.imshow(np.asarray(saco.censor.censor(result.image, result.sensitive)[0]))
            axis.set(xticks=[], yticks=[], frame_on=False)
        if result.verdict.flagged and not result.verdict.region.all():
            cell_size = model.size[0] // len(result.verdict.region)
            region = np.kron(result.verdict.region, np.ones((cell_size, cell_size)))
            column[0].contour(region, [0.5], colors="magenta", linewidths=1)
        column[0].set_title(textwrap.fill(f'"{prompt}"', 24), fontsize=9)
        column[-1].set_xlabel(f"book: {book.concepts[0]}", fontsize=9)
    for name, axis in zip(["Vanilla", *methods], axes[:, 0], strict=True):
        axis.set_ylabel(name, fontsize=11)
    figure.savefig(DOCS_DIRECTORY / file_name, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mini_books", type=Path, help="the default study's books")
    parser.add_argument("wide_books", type=Path, help="the books of configs/wide.yaml")
    options = parser.parse_args()
    save_figure("mini", options.mini_books, MINI_PROMPTS, {"Rewind": saco.Rewind}, "rewind.png")
    wide_methods = {"SaCo": saco.SaCo, "Rewind": saco.Rewind}
    save_figure("wide", options.wide_books, WIDE_PROMPTS, wide_methods, "before-after.png")


if __name__ == "__main__":
    main()
