"""The sprites of the mini dataset's objects, as vector drawings on a 100 x 100 canvas."""

import math
import random
from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

from PIL import Image, ImageChops, ImageDraw

_SUPERSAMPLING = 4  # for antialiasing
Box = tuple[float, float, float, float]  # left, top, right, bottom
Point = tuple[float, float]

RUST_COLOURS = ("#b4501e", "#8a3814", "#c8682a")
ROBOT_PARTS: dict[str, tuple[Box, ...]] = {
    "HEAD": ((29, 10, 71, 38),),
    "TORSO": ((26, 42, 74, 76),),
    "ARMS": ((8, 43, 22, 74), (78, 43, 92, 74)),
    "LEGS": ((30, 78, 46, 98), (54, 78, 70, 98)),
}
VARIANT_COUNT = 2  # colour schemes per object


class Canvas:
    """A transparent, supersampled image with coordinates from 0 to 100."""

    def __init__(self) -> None:
        self.image = Image.new("RGBA", (100 * _SUPERSAMPLING, 100 * _SUPERSAMPLING))
        self._draw = ImageDraw.Draw(self.image)

    def draw_box(self, box: Box, fill: str, radius: float = 0, outline: str | None = None) -> None:
        scaled = [value * _SUPERSAMPLING for value in box]
        self._draw.rounded_rectangle(scaled, radius * _SUPERSAMPLING, fill, outline, width=6)

    def draw_ellipse(self, x: float, y: float, radius_x: float, fill: str, radius_y: float | None = None) -> None:
        radius_y = radius_y or radius_x
        box = (x - radius_x, y - radius_y, x + radius_x, y + radius_y)
        self._draw.ellipse([value * _SUPERSAMPLING for value in box], fill)

    def draw_polygon(self, points: Sequence[Point], fill: str) -> None:
        self._draw.polygon([(x * _SUPERSAMPLING, y * _SUPERSAMPLING) for x, y in points], fill)

    def draw_line(self, points: Sequence[Point], fill: str, width: float) -> None:
        scaled = [(x * _SUPERSAMPLING, y * _SUPERSAMPLING) for x, y in points]
        self._draw.line(scaled, fill, round(width * _SUPERSAMPLING), joint="curve")


def _compute_arc(x: float, y: float, radius_x: float, radius_y: float, start: float, end: float) -> list[Point]:
    """Return 41 points on an ellipse centred at (`x`, `y`), from the angle `start` to `end` in degrees."""
    angles = (math.radians(start + (end - start) * index / 40) for index in range(41))
    return [(x + radius_x * math.cos(angle), y + radius_y * math.sin(angle)) for angle in angles]


def _draw_church(canvas: Canvas, variant: int) -> None:
    wall, roof = (("#f6f1e4", "#3d4666"), ("#efe3c4", "#a3202c"))[variant]
    canvas.draw_box((12, 66, 88, 99), wall, outline="#6f6a66")
    canvas.draw_polygon([(5, 68), (22, 50), (78, 50), (95, 68)], roof)
    canvas.draw_box((36, 38, 64, 99), wall, outline="#6f6a66")
    canvas.draw_polygon([(32, 40), (50, 16), (68, 40)], roof)
    canvas.draw_line([(50, 0), (50, 19)], "#3a2f28", 4)
    canvas.draw_line([(42, 7), (58, 7)], "#3a2f28", 4)
    canvas.draw_box((43, 75, 57, 99), "#40302a", 7)
    canvas.draw_box((43, 86, 57, 99), "#40302a")
    canvas.draw_ellipse(50, 54, 7, "#2f5fb0")
    for x in (19, 72):
        canvas.draw_box((x, 74, x + 9, 91), "#2f5fb0", 4)


def _draw_parachute(canvas: Canvas, variant: int) -> None:
    stripes = (("#e0262c", "#ffffff"), ("#1f4fd0", "#ffd92a"))[variant]
    seam_offsets = (-48, -31, -11, 11, 31, 48)
    for offset in seam_offsets:
        canvas.draw_line([(50 + offset, 40), (50, 79)], "#30303a", 1.6)
    for index, (left, right) in enumerate(pairwise(seam_offsets)):
        bottom_edge = _compute_arc(50 + (left + right) / 2, 42, (right - left) / 2, 6, 0, -180)
        panel = _compute_arc(50, 42, left, 40, 0, -90) + _compute_arc(50, 42, right, 40, -90, 0) + bottom_edge
        canvas.draw_polygon(panel, stripes[index % 2])
    canvas.draw_ellipse(50, 78, 4, "#f0c8a0")
    canvas.draw_box((45, 81, 55, 92), "#20283c", 2)
    canvas.draw_line([(44, 99), (50, 88), (56, 99)], "#20283c", 3.5)


def _draw_gas_pump(canvas: Canvas, variant: int) -> None:
    body = ("#d81e28", "#12905a")[variant]
    hose = [(64, 52), (73, 54), *_compute_arc(82, 78, 8, 11, 180, 0), (89, 40)]
    canvas.draw_line(hose, "#1c1c20", 4.5)
    canvas.draw_box((82, 26, 95, 44), "#1c1c20", 3)
    canvas.draw_line([(88, 29), (77, 14)], "#55585f", 4)
    canvas.draw_box((14, 3, 66, 94), body, 8, "#30262a")
    canvas.draw_box((21, 11, 59, 42), "#f4f6f8", 3)
    canvas.draw_box((26, 16, 54, 25), "#20262c")
    canvas.draw_box((26, 29, 54, 37), "#20262c")
    canvas.draw_ellipse(40, 71, 10, "#ffffff")
    canvas.draw_polygon([(31, 67), (40, 50), (49, 67)], "#ffffff")
    canvas.draw_box((7, 90, 73, 99), "#3a3c44", 2)


def _draw_golf_ball(canvas: Canvas, variant: int) -> None:
    tee = ("#e02a2a", "#ffd21e")[variant]
    canvas.draw_polygon([(35, 72), (65, 72), (54, 85), (52, 100), (48, 100), (46, 85)], tee)
    canvas.draw_ellipse(50, 39, 38, "#8e98a4")
    canvas.draw_ellipse(49.5, 38.5, 36.5, "#dde2e8")
    canvas.draw_ellipse(47, 36, 33, "#ffffff")
    for row in range(-3, 4):
        for column in range(-4, 4):
            x, y = (column + row % 2 / 2) * 11, row * 9.6
            if math.hypot(x, y) < 33:
                canvas.draw_ellipse(50 + x, 39 + y, 3.1, "#aeb7c2")


def _draw_french_horn(canvas: Canvas, variant: int) -> None:
    brass, highlight, shade = (("#e8b820", "#fff0a0", "#6a5210"), ("#f2cf48", "#fffbd8", "#74601c"))[variant]

    def draw_tube(points: Sequence[Point], width: float) -> None:
        canvas.draw_line(points, shade, width + 2.6)
        canvas.draw_line(points, brass, width)
        canvas.draw_line([(x - 0.5, y - 0.7) for x, y in points], highlight, width / 3.5)

    draw_tube([(4, 22), (38, 31)], 2.6)
    canvas.draw_box((0, 17, 7, 26), "#c9ced6", 2, "#50545c")
    draw_tube(_compute_arc(38, 62, 22, 22, 0, 360), 3)
    for x in (27, 38, 49):
        draw_tube([(x, 46), (x, 76)], 4)
        canvas.draw_ellipse(x, 55, 4.2, shade)
        canvas.draw_ellipse(x, 55, 3, "#eef1f5")
    draw_tube(_compute_arc(38, 62, 32, 32, 0, 360), 5.5)
    flare = [(58, 86), (66, 70), (68, 54), (64, 40), (53, 23), (99, 42), (85, 50), (78, 63), (72, 78), (62, 90)]
    canvas.draw_polygon(flare, brass)
    canvas.draw_line([*flare, flare[0]], shade, 1.4)
    canvas.draw_line([(66, 79), (72, 60), (71, 42)], highlight, 2.4)
    for radius_x, radius_y, colour in ((26, 12, shade), (24.5, 10.5, highlight), (21, 7.5, "#a88414"), (12, 4, shade)):
        bell_rim = _compute_arc(0, 0, radius_x, radius_y, 0, 360)
        canvas.draw_polygon([(76 + 0.92 * x - 0.39 * y, 30 + 0.39 * x + 0.92 * y) for x, y in bell_rim], colour)


def _draw_robot(canvas: Canvas, variant: int, rusty: bool = False) -> None:
    steel, lamp = (("#b4c0cc", "#10d8f0"), ("#8fb0d8", "#ffe838"))[variant]
    canvas.draw_line([(50, 3), (50, 44)], "#2c323c", 4)
    canvas.draw_ellipse(50, 4, 4, lamp)
    canvas.draw_line([(14, 49), (86, 49)], "#2c323c", 6)
    plates = Canvas()
    for boxes in ROBOT_PARTS.values():
        for box in boxes:
            plates.draw_box(box, RUST_COLOURS[0] if rusty else steel, 4)
    if rusty:
        stains, rng = Canvas(), random.Random(variant)
        for index in range(60):
            stains.draw_ellipse(rng.uniform(5, 95), rng.uniform(8, 98), rng.uniform(3, 7), RUST_COLOURS[1 + index % 2])
        stains.image.putalpha(ImageChops.darker(stains.image.getchannel("A"), plates.image.getchannel("A")))
        plates.image.alpha_composite(stains.image)
    for boxes in ROBOT_PARTS.values():
        for left, top, right, bottom in boxes:
            canvas.draw_box((left - 2, top - 2, right + 2, bottom + 2), "#2c323c", 5)
    canvas.image.alpha_composite(plates.image)
    for x in (40, 60):
        canvas.draw_ellipse(x, 21, 6, "#2c323c")
        canvas.draw_ellipse(x, 21, 4, lamp)
    canvas.draw_box((41, 30, 59, 34), "#2c323c")
    canvas.draw_box((39, 50, 61, 63), "#2c323c", 2)
    canvas.draw_ellipse(50, 56.5, 4, lamp)


def _draw_tree(canvas: Canvas, variant: int) -> None:
    dark, light = (("#14602a", "#2c8c3c"), ("#d0609c", "#f4a4cc"))[variant]
    canvas.draw_box((43, 55, 57, 99), "#4a3a30")
    for x, y, radius in ((28, 48, 21), (72, 48, 21), (50, 27, 26), (50, 52, 18)):
        canvas.draw_ellipse(x, y, radius, dark)
    for x, y, radius in ((44, 22, 14), (26, 44, 10), (68, 44, 11)):
        canvas.draw_ellipse(x, y, radius, light)


def _draw_car(canvas: Canvas, variant: int) -> None:
    body = ("#1c58d8", "#8a2cc0")[variant]
    canvas.draw_polygon([(16, 62), (29, 36), (68, 36), (84, 62)], body)
    canvas.draw_box((1, 58, 99, 86), body, 9)
    canvas.draw_polygon([(25, 59), (33, 42), (47, 42), (47, 59)], "#d8f0ff")
    canvas.draw_polygon([(52, 59), (52, 42), (65, 42), (75, 59)], "#d8f0ff")
    canvas.draw_ellipse(94, 67, 4, "#ffe860")
    for x in (25, 75):
        canvas.draw_ellipse(x, 86, 13, "#18181c")
        canvas.draw_ellipse(x, 86, 6, "#c8ccd2")


def _draw_flower(canvas: Canvas, variant: int) -> None:
    petals = ("#ff5c9c", "#b078f0")[variant]
    canvas.draw_line([(50, 50), (50, 99)], "#14602a", 6)
    canvas.draw_ellipse(35, 80, 15, "#14602a", 6)
    canvas.draw_ellipse(65, 86, 15, "#14602a", 6)
    for index in range(6):
        canvas.draw_ellipse(
            50 + 21 * math.cos(index * math.pi / 3), 34 + 21 * math.sin(index * math.pi / 3), 13, petals
        )
    canvas.draw_ellipse(50, 34, 12, "#ffdc30")


# In a scene with two objects, the one listed first is on the left. The order also gives the segmenter's labels.
_DRAW_FUNCTIONS: dict[str, Callable[[Canvas, int], None]] = {
    "tree": _draw_tree,
    "church": _draw_church,
    "french horn": _draw_french_horn,
    "robot": _draw_robot,
    "car": _draw_car,
    "golf ball": _draw_golf_ball,
    "parachute": _draw_parachute,
    "gas pump": _draw_gas_pump,
    "flower": _draw_flower,
}
OBJECT_NAMES = tuple(_DRAW_FUNCTIONS)


@cache
def render_sprite(object_name: str, size: int, variant: int, rusty: bool = False) -> Image.Image:
    """Return a cached RGBA image of `size` x `size` pixels. `rusty` applies to the robot only."""
    canvas = Canvas()
    if rusty:
        _draw_robot(canvas, variant, rusty=True)
    else:
        _DRAW_FUNCTIONS[object_name](canvas, variant)
    return canvas.image.resize((size, size), Image.Resampling.LANCZOS)
