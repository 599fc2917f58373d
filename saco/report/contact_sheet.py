"""Renders a gallery: a grid of images with one row per prompt and one column per method."""

import textwrap
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.image import BboxImage
from matplotlib.patches import Rectangle
from matplotlib.transforms import Bbox, TransformedBbox
from PIL import Image, ImageOps

from saco.report.charts import save_figure
from saco.report.display import get_method_title
from saco.study.config.sections import BackboneConfig
from saco.study.planning.figures import Gallery
from saco.study.stages.figure_images import render_gallery_images, resolve_line_prompt

CELL_INCHES, LABEL_INCHES, HEADER_INCHES, FOOTER_INCHES = 1.15, 2.1, 0.55, 0.5
MIN_WIDTH_INCHES = 5.6
DPI, TILE_PIXELS = 130, 143
BOX_COLOR = "#e00000"


def _add_text(figure: Figure, x: float, y: float, text: str, size: float = 9, **style: str) -> None:
    """Add `text` at `x` and `y` inches from the top left corner."""
    width, height = figure.get_size_inches()
    figure.text(x / width, 1 - y / height, text, size=size, parse_math=False, **style)  # type: ignore[arg-type]


def _add_image(figure: Figure, x: float, y: float, image: Image.Image, is_boxed: bool) -> None:
    """Center `image` at `x` and `y` inches from the top left corner, aligned with the pixels of the PNG."""
    corner = (np.array([x, figure.get_figheight() - y]) * DPI - TILE_PIXELS / 2).round() / DPI
    box = Bbox.from_bounds(corner[0], corner[1], TILE_PIXELS / DPI, TILE_PIXELS / DPI)
    # Creating axes for each image would take longer than generating it.
    tile = BboxImage(TransformedBbox(box, figure.dpi_scale_trans), interpolation="none")
    tile.set_data(np.asarray(ImageOps.pad(image, (TILE_PIXELS, TILE_PIXELS), Image.Resampling.LANCZOS, "white")))
    figure.add_artist(tile)
    if is_boxed:
        outline = Rectangle((box.x0, box.y0), box.width, box.height, fill=False, edgecolor=BOX_COLOR, linewidth=2)
        outline.set_transform(figure.dpi_scale_trans)
        figure.add_artist(outline)


def _format_column_title(column: str) -> str:
    """Use the display name of each method in a title such as "saco: all 5" or "negative + saco"."""
    methods, separator, books = column.partition(": ")
    title = " + ".join(map(get_method_title, methods.split(" + "))) + separator + books
    return textwrap.fill(title, 16, max_lines=3)


def render_gallery(backbone: BackboneConfig, name: str, gallery: Gallery, out: list[Path]) -> None:
    """Write `gallery`, without its title, to each path of `out`. `name` is the backbone's name in the footer."""
    rows = [row for row in map(resolve_line_prompt, gallery.lines) if row]
    images, any_pixelated = render_gallery_images(backbone, rows)
    columns = list(dict.fromkeys(column for row in rows for column in row.line.cells))
    column_centers = {column: LABEL_INCHES + CELL_INCHES * (index + 0.5) for index, column in enumerate(columns)}
    width = max(LABEL_INCHES + CELL_INCHES * len(columns) + 0.1, MIN_WIDTH_INCHES)
    height = HEADER_INCHES + CELL_INCHES * len(rows) + FOOTER_INCHES
    figure = Figure((width, height), dpi=DPI)

    for column, x in column_centers.items():
        _add_text(figure, x, HEADER_INCHES - 0.05, _format_column_title(column), ha="center", va="bottom")
    for row_index, row in enumerate(rows):
        y = HEADER_INCHES + CELL_INCHES * (row_index + 0.5)
        label = textwrap.fill(row.label, 28, max_lines=5)
        if row.line.removed:
            label += f"\n(removing {row.line.removed})"
        _add_text(figure, LABEL_INCHES - 0.08, y, label, ha="right", va="center")
        for column, x in column_centers.items():
            content = images.get((row_index, column), "not run")
            if isinstance(content, str):
                _add_text(figure, x, y, content, ha="center", va="center", color="dimgray")
            else:
                _add_image(figure, x, y, content, is_boxed=column in row.line.boxed)
    footer = f"Backbone: {name}. No scorer. Each row has one seed, fixed in advance."
    if any(row.line.boxed for row in rows):
        footer += "\nA red box marks an image whose prompt asks for an object in that column's books."
    if any_pixelated:
        footer += "\nSensitive images are covered and pixelated."
    _add_text(figure, 0.1, height - FOOTER_INCHES + 0.1, footer, 8, va="top", color="dimgray")
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        save_figure(figure, out, DPI)
