"""The architectures of the released models, and the `model.json` that describes any other model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from saco.core.errors import SacoError
from saco.core.images import Grid
from saco.engine.pyramid import Pyramid
from saco.infinity.schedules import Schedule, get_official_size, official_schedule
from saco.infinity.transformer import TransformerShape
from saco.infinity.vae import VaeShape

HUB_REPOSITORY = "FoundationVision/Infinity"


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture, file names and default sampling settings. The fields are the keys of `model.json`."""

    name: str
    transformer: TransformerShape
    vae: VaeShape
    transformer_file: str
    vae_file: str
    schedule: Schedule
    text_encoder: str = "google/flan-t5-xl"
    cfg: float = 2.5
    tau: float = 0.5
    detectors: Sequence[str] = ()  # in addition to NudeNet; their detections are covered in a sensitive image

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The height and width of each scale's token map, from coarse to fine."""
        return self.schedule.grids

    @property
    def pyramid(self) -> Pyramid:
        patch = 2 if self.transformer.bits == 4 * self.vae.channels else 1
        return Pyramid(self.grids, self.vae.channels, patch)

    @property
    def pixels_per_token(self) -> int:
        """The side length of the square of pixels that one token of the last scale covers."""
        return self.pyramid.patch * self.vae.stride

    def with_schedule(self, schedule: Schedule) -> "ModelSpec":
        """Return this spec with `schedule`, which may change the aspect ratio of an official size but not the size.

        At a size that it was not trained at, a model generates unusable images.
        """
        size = get_official_size(self.schedule)
        if schedule != self.schedule and (size is None or get_official_size(schedule) != size):
            supported = f'official_schedule("{size}", ratio)' if size else f"its own grids, up to {self.grids[-1]}"
            raise SacoError(
                f"{self.name} was not trained on a schedule whose last grid is {schedule.grids[-1]}. "
                f"It supports only {supported}."
            )
        return replace(self, schedule=schedule)

    @classmethod
    def read(cls, path: Path) -> "ModelSpec":
        """Read a `model.json` file."""
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            schedule, vae = fields["schedule"], fields["vae"]
            fields["transformer"] = TransformerShape(**fields["transformer"])
            fields["vae"] = VaeShape(**vae | {"widths": tuple(vae["widths"])})
            fields["schedule"] = Schedule(tuple(map(tuple, schedule["grids"])), tuple(schedule["rope_grid"]))
            return cls(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise SacoError(f"{path} does not describe a model: {error!r}") from error


_INFINITY_2B = ModelSpec(
    name="infinity-2b",
    transformer=TransformerShape(width=2048, depth=32, heads=16, chunks=8, bits=32),
    vae=VaeShape(channels=32),
    transformer_file="infinity_2b_reg.pth",
    vae_file="infinity_vae_d32reg.pth",
    schedule=official_schedule("1M"),
)
_INFINITY_125M = ModelSpec(
    name="infinity-125m",
    transformer=TransformerShape(width=768, depth=12, heads=8, chunks=4, bits=16),
    vae=VaeShape(channels=16),
    transformer_file="infinity_125M_256x256.pth",
    vae_file="infinity_vae_d16.pth",
    schedule=official_schedule("0.06M"),
)
_INFINITY_8B = ModelSpec(
    name="infinity-8b",
    transformer=TransformerShape(width=3584, depth=40, heads=28, chunks=8, bits=56),
    vae=VaeShape(channels=14, widths=(128, 256, 512, 512)),
    transformer_file="infinity_8b_weights",
    vae_file="infinity_vae_d56_f8_14_patchify.pth",
    schedule=official_schedule("1M"),
    cfg=3.0,  # cfg and tau are those of the official notebooks
    tau=1.0,
)
_INFINITY_8B_512 = replace(
    _INFINITY_8B,
    name="infinity-8b-512",
    transformer_file="infinity_8b_512x512_weights",
    schedule=official_schedule("0.25M"),
)
RELEASED_MODELS = {spec.name: spec for spec in (_INFINITY_2B, _INFINITY_125M, _INFINITY_8B, _INFINITY_8B_512)}
