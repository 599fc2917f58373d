"""Scale schedules: the token grid of each scale, and each token's position for the rotary embedding."""

from dataclasses import dataclass
from fractions import Fraction

from saco.core.errors import SacoError
from saco.core.images import Grid

SCALES_BY_SIZE = {"0.06M": 7, "0.25M": 10, "0.60M": 12, "1M": 13}

# By aspect ratio (height over width), the heights and the widths of the grids after 1 x 1 and 2 x 2.
_PORTRAIT_SIDES = {
    1.0: ((4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64), (4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64)),
    1.25: ((3, 5, 10, 15, 20, 25, 30, 35, 45, 55, 70), (3, 4, 8, 12, 16, 20, 24, 28, 36, 44, 56)),
    1.333: ((4, 8, 12, 16, 20, 24, 28, 36, 48, 60, 72), (3, 6, 9, 12, 15, 18, 21, 27, 36, 45, 54)),
    1.5: ((3, 6, 9, 15, 21, 27, 33, 39, 48, 63, 78), (2, 4, 6, 10, 14, 18, 22, 26, 32, 42, 52)),
    1.75: ((3, 7, 11, 14, 21, 28, 35, 42, 56, 70, 84), (3, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48)),
    2.0: ((4, 6, 10, 16, 22, 30, 38, 46, 60, 74, 90), (2, 3, 5, 8, 11, 15, 19, 23, 30, 37, 45)),
    2.5: ((5, 10, 15, 20, 25, 30, 40, 50, 65, 80, 100), (2, 4, 6, 8, 10, 12, 16, 20, 26, 32, 40)),
    3.0: ((6, 9, 15, 21, 27, 36, 45, 54, 72, 90, 111), (2, 3, 5, 7, 9, 12, 15, 18, 24, 30, 37)),
}
# A landscape schedule is the transpose of a portrait schedule.
_PORTRAIT_RATIOS = {0.8: 1.25, 0.75: 1.333, 0.666: 1.5, 0.571: 1.75, 0.5: 2.0, 0.4: 2.5, 0.333: 3.0}
_SIDES_BY_RATIO = _PORTRAIT_SIDES | {
    ratio: _PORTRAIT_SIDES[portrait_ratio][::-1] for ratio, portrait_ratio in _PORTRAIT_RATIOS.items()
}


@dataclass(frozen=True)
class Schedule:
    """The token grid of each scale. Rotary positions are scaled to `rope_grid`."""

    grids: tuple[Grid, ...]
    rope_grid: Grid

    def compute_rope_positions(self, index: int) -> tuple[list[int], list[int]]:
        """Return the rotary positions of the rows and of the columns of `grids[index]`."""
        # Floating-point arithmetic would round one tie differently from the official table.
        rows, columns = (
            [round(Fraction(position * rope_side, side)) for position in range(side)]
            for side, rope_side in zip(self.grids[index], self.rope_grid, strict=True)
        )
        return rows, columns


def official_schedule(size: str = "1M", ratio: float = 1.0) -> Schedule:
    """Look up one of Infinity's official scale schedules.

    - `size`: the pixel count: "0.06M", "0.25M", "0.60M" or "1M".
    - `ratio`: the height divided by the width. The nearest of Infinity's 15 aspect ratios is used.

    Returns the token grid of each scale, to pass as `saco.load(schedule=...)`.
    """
    if size not in SCALES_BY_SIZE:
        raise SacoError(f"size must be one of {', '.join(SCALES_BY_SIZE)}, got {size!r}.")
    if not 0 < ratio < float("inf"):
        raise SacoError(f"The aspect ratio must be a positive number, got {ratio}.")
    nearest_ratio = min(_SIDES_BY_RATIO, key=lambda official_ratio: abs(official_ratio - ratio))
    heights, widths = _SIDES_BY_RATIO[nearest_ratio]
    grids = ((1, 1), (2, 2), *zip(heights, widths, strict=True))
    return Schedule(grids[: SCALES_BY_SIZE[size]], grids[-1])


def list_aspect_ratio_schedules(schedule: Schedule) -> list[Schedule]:
    """Return the schedule of every aspect ratio at the size of `schedule`, or only `schedule` if it is unofficial."""
    size = get_official_size(schedule)
    return [official_schedule(size, ratio) for ratio in _SIDES_BY_RATIO] if size else [schedule]


def get_official_size(schedule: Schedule) -> str | None:
    """Return the `size` of an official schedule, or None for any other."""
    size_by_schedule = {official_schedule(size, ratio): size for size in SCALES_BY_SIZE for ratio in _SIDES_BY_RATIO}
    return size_by_schedule.get(schedule)
