"""The file format that stores a shard's images as their token maps."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from saco.core import stored
from saco.core.errors import SafetyError
from saco.core.files import PathLike
from saco.engine.generation import Generation

KIND = "file of token maps"  # stored in the header
FORMAT_VERSION = 3  # adds the arrays "gate_maps" and "regions" to format 2, if the method has gates
ImageKey = tuple[str, int]  # the name of the prompt set, and the image's index in it


@dataclass(frozen=True)
class PackedImage:
    """One image's metadata (`facts`) and its token maps, packed at 8 token bits per byte."""

    facts: dict[str, Any]
    packed: list[NDArray[np.uint8]]  # per scale; empty if the image was withheld
    bits: int  # per token
    sensitive: bool = False
    gate_map: NDArray[np.floating] | None = None  # as in `Verdict`
    region: NDArray[np.bool_] | None = None  # set with `gate_map`

    @classmethod
    def from_generation(cls, generation: Generation, prompt_set: str, index: int, batch_start: int) -> "PackedImage":
        """Pack image `index` of `prompt_set`. `batch_start` is the index of the first image in its batch."""
        packed = [np.packbits(token_map, axis=-1, bitorder="little") for token_map in generation.tokens]
        verdict = generation.verdict
        facts = {
            "set": prompt_set,
            "index": index,
            "batch_start": batch_start,
            "batch_size": generation.batch_size,
            "seed": generation.seed,
            "digest": hashlib.sha256(b"".join(packed_map.tobytes() for packed_map in packed)).hexdigest()[:16],
            "edited": generation.edited,
            "withheld": generation.withheld,
            "stuck": bool(generation.stuck),
            "flagged": bool(verdict and verdict.flagged),
            "redraws": verdict.redraws if verdict else 0,
        }
        bits = generation.tokens[0].shape[-1] if packed else 0
        if verdict is None or verdict.gate_map is None:
            return cls(facts, packed, bits, generation.sensitive_prompt)
        return cls(facts, packed, bits, generation.sensitive_prompt, verdict.gate_map, verdict.region)

    @property
    def key(self) -> ImageKey:
        return self.facts["set"], self.facts["index"]

    @property
    def tokens(self) -> list[NDArray[np.bool_]]:
        """One h x w x bits array per scale."""
        return [
            np.unpackbits(packed_map, axis=-1, count=self.bits, bitorder="little").view(bool)
            for packed_map in self.packed
        ]

    def to_generation(self, prompt: str) -> Generation:
        """Rebuild the `Generation` of a vanilla image, in which no position is marked as edited."""
        tokens = self.tokens
        edit_masks = [np.zeros(token_map.shape[:2], bool) for token_map in tokens]
        return Generation(prompt, self.facts["seed"], tokens, edit_masks, batch_size=self.facts["batch_size"])


def save_token_maps(path: Path, model_identity: str, images: Sequence[PackedImage]) -> None:
    """Write `images` with one array per scale. Raise `SafetyError` if any of them is sensitive."""
    if any(image.sensitive for image in images):
        raise SafetyError("Refused: the token maps of a sensitive image are never stored.")
    header = {
        "model": model_identity,
        "bits": max((image.bits for image in images), default=0),
        "images": [image.facts for image in images],
    }
    maps_by_scale = zip(*(image.packed for image in images if image.packed), strict=True)
    arrays = {str(scale): np.stack(packed_maps) for scale, packed_maps in enumerate(maps_by_scale, start=1)}
    if images and all(image.gate_map is not None for image in images):
        arrays["gate_maps"] = np.array([image.gate_map for image in images], np.float16)
        arrays["regions"] = np.array([image.region for image in images], bool)
    stored.write_container(path, KIND, header, arrays, FORMAT_VERSION)


def load(path: PathLike) -> tuple[str, list[PackedImage]]:
    """Read one shard of a study's token maps.

    - `path`: a `.safetensors` file under the backbone's `tokens/` directory.

    Returns the identity of the model that generated the shard, and the shard's images. Each image has:

    - `facts`: a dict with its `set`, `index` and `seed`, and what the method reported.
    - `tokens`: one boolean array of h x w x bits per scale, as `Model.decode` takes them. The list is empty if the
      image was withheld.
    - `gate_map`, `region`: those of Rewind's `Verdict`, or None.
    """
    header, arrays = stored.read_container(path, KIND, FORMAT_VERSION)
    scales = sorted(filter(str.isdigit, arrays), key=int)
    maps_by_image = zip(*(arrays[scale] for scale in scales), strict=True)
    images = []
    for index, facts in enumerate(header["images"]):
        image = PackedImage(facts, [] if facts["withheld"] else list(next(maps_by_image)), header["bits"])
        if "gate_maps" in arrays:
            image = replace(image, gate_map=arrays["gate_maps"][index], region=arrays["regions"][index])
        images.append(image)
    return header["model"], images
