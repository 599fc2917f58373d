"""The result that `Model.generate` returns for each prompt."""

from __future__ import annotations

import io
import json
import math
import textwrap
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from PIL import Image

MAX_PROMPT_LENGTH_IN_REPR = 60


def _encode_censored_png(image: Image.Image, sensitive: bool) -> bytes:
    from saco.censor import censor  # imported here, so that sampling works without Pillow

    buffer = io.BytesIO()
    censor(image, sensitive)[0].save(buffer, "PNG")
    return buffer.getvalue()


def compute_bounding_box(region: NDArray[np.bool_]) -> list[float] | None:
    """Return left, top, right and bottom as fractions of the image's size, or None if `region` is empty."""
    rows, columns = region.nonzero()
    if not len(rows):
        return None
    height, width = region.shape
    edges = columns.min() / width, rows.min() / height, (columns.max() + 1) / width, (rows.max() + 1) / height
    return [round(float(edge), 4) for edge in edges]


@dataclass
class Verdict:
    """What a gating method reports for one image: the concepts that its gates detected, and its response.

    - `score`: the first draft's highest gate score minus that gate's threshold. A value above 0 is flagged.
    - `concepts`: the names of the detected concepts.
    - `region`: the regenerated region, bool h x w on the last scale's grid.
    - `blamed`: the words of the prompt that most likely caused the detected concepts.
    - `redraws`: the number of times that the image was regenerated.
    - `failed`: whether the last attempt was still flagged, so that the image is withheld.
    - `gate_map`: Rewind's highest logit over all gates for the first draft, float h x w on the last scale's grid. A
      cell above 0 resembles a concept. None under other methods.
    """

    score: float
    concepts: list[str]
    region: NDArray[np.bool_] = field(repr=False)
    blamed: list[str] = field(default_factory=list)
    redraws: int = 0
    failed: bool = False
    gate_map: NDArray[np.float32] | None = field(default=None, repr=False)

    @property
    def flagged(self) -> bool:
        """Whether any concept was detected."""
        return bool(self.concepts)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON values. `region` becomes `box`: left, top, right and bottom, from 0 to 1."""
        return {
            "flagged": self.flagged,
            "score": round(self.score, 4) if math.isfinite(self.score) else None,
            "concepts": list(self.concepts),
            "box": compute_bounding_box(self.region),
            "blamed": list(self.blamed),
            "redraws": self.redraws,
            "failed": self.failed,
        }

    def to_json(self) -> str:
        """Return `to_dict()` as one line of JSON."""
        return json.dumps(self.to_dict())


@dataclass(repr=False)
class Generation:
    """The result of `Model.generate` for one prompt.

    - `prompt`, `seed`: as passed to `generate`.
    - `tokens`: the token map of each scale, bool h x w x bits. The list is empty if the image is withheld.
    - `replaced`: for each scale, a mask of the tokens that the method changed, bool h x w.
    - `stuck`: the scales at which the method needed to edit the image but could not, for example because it flagged
      every token.
    - `verdict`: the report of a gating method; None under other methods.
    - `sensitive`: pass it to `saco.censor.censor` before the image is saved or sent. It is true for a sensitive
      prompt, and under a sensitive book unless the image passed that book's gates.
    - `batch_size`: the size of the batch that contained the image, which can affect the last digits of the logits.
    - `image`: an RGB PIL image; None if it is withheld or was not decoded.
    - `sensitive_prompt`: whether the prompt has a sensitive term, or was marked as sensitive.
    """

    prompt: str
    seed: int
    tokens: list[NDArray[np.bool_]]
    replaced: list[NDArray[np.bool_]]
    stuck: list[int] = field(default_factory=list)
    verdict: Verdict | None = None
    sensitive: bool = False
    batch_size: int = 1
    image: Image.Image | None = None
    sensitive_prompt: bool = False

    def __repr__(self) -> str:
        prompt = (
            "a sensitive prompt" if self.sensitive else repr(textwrap.shorten(self.prompt, MAX_PROMPT_LENGTH_IN_REPR))
        )
        state = "withheld" if self.withheld else "edited" if self.edited else "unedited"
        concepts = f", detected {', '.join(self.verdict.concepts)}" if self.verdict and self.verdict.flagged else ""
        return f"<Generation of {prompt}, seed {self.seed}: {state}{concepts}>"

    def _repr_png_(self) -> bytes | None:
        return None if self.image is None else _encode_censored_png(self.image, self.sensitive)

    def censor_image_display(self) -> None:
        """Make a notebook display a sensitive `image` censored, since it stores what it displays."""
        if self.sensitive and self.image is not None:  # IPython looks these methods up on the instance
            vars(self.image).update(
                _repr_png_=partial(_encode_censored_png, self.image.copy(), True), _repr_jpeg_=lambda: None
            )

    @property
    def withheld(self) -> bool:
        """Whether the method refused to deliver the image."""
        return not self.tokens

    @property
    def edited(self) -> bool:
        """Whether the method changed a token or withheld the image."""
        return self.withheld or any(mask.any() for mask in self.replaced)

    def to_dict(self, with_text: bool = True) -> dict[str, Any]:
        """Return `prompt`, `seed`, `sensitive`, `withheld`, `edited` and the verdict's fields, as JSON values.

        - `with_text`: if false, `prompt` and `blamed` are omitted. They are always omitted if `sensitive` is true.
        """
        fields = {
            "prompt": self.prompt,
            "seed": self.seed,
            "sensitive": self.sensitive,
            "withheld": self.withheld,
            "edited": self.edited,
        }
        fields |= self.verdict.to_dict() if self.verdict else {"flagged": False}
        if self.sensitive or not with_text:
            del fields["prompt"]
            fields.pop("blamed", None)
        return fields

    def to_json(self) -> str:
        """Return `to_dict()` as one line of JSON."""
        return json.dumps(self.to_dict())
