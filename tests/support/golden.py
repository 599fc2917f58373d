"""Reads a directory of reference outputs, and loads its seeded models through the real checkpoint loaders."""

import hashlib
import json
from functools import lru_cache
from itertools import groupby

import torch
from safetensors.torch import load_file, save_file

from saco.core.weights import SHARD_INDEX
from saco.infinity.checkpoints import load_transformer, load_vae
from saco.infinity.transformer import TransformerShape
from saco.infinity.vae import VaeShape
from support.seeded import generate_seeded_weights


def _update_digest(digest, weights):
    for key in sorted(weights):
        if not key.endswith("lfq.mask"):
            digest.update(weights[key].numpy().tobytes())
    return digest


class GoldenDirectory:
    def __init__(self, path, scratch_directory=None, device="cpu"):
        self.path, self.scratch_directory, self.device = path, scratch_directory, torch.device(device)
        self.index = self.read_json("cases.json")
        self.get_transformer = lru_cache(1)(self._build_transformer)
        self.get_vae = lru_cache(2)(self._build_vae)

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    def load_tensors(self, case):
        return {name: value.to(self.device) for name, value in load_file(self.path / f"{case}.safetensors").items()}

    def _build_transformer(self, name, dtype=torch.float32):
        entry, model_directory = self.index["models"][name], self.scratch_directory / name
        digest, weight_map = hashlib.sha256(), {}
        model_directory.mkdir(exist_ok=True)
        # With one shard per block, the 2B model is never in memory at once: the loader memory-maps the files.
        blocks = groupby(sorted(self.read_json(entry["keys"]).items()), lambda item: item[0].split(".")[:4])
        for shard_index, (_, shapes) in enumerate(blocks):
            weights = generate_seeded_weights(entry["salt"], dict(shapes))
            _update_digest(digest, weights)
            (model_directory / f"{shard_index}.safetensors").unlink(missing_ok=True)
            save_file(weights, model_directory / f"{shard_index}.safetensors")
            weight_map |= dict.fromkeys(weights, f"{shard_index}.safetensors")
        assert entry.get("sha256") in (None, digest.hexdigest())
        (model_directory / SHARD_INDEX).write_text(json.dumps({"weight_map": weight_map}))
        sizes = (entry[key] for key in ("width", "depth", "heads", "chunks", "bits_per_token", "text_channels"))
        return load_transformer(model_directory, TransformerShape(*sizes), self.device, dtype)

    def _build_vae(self, name, dtype=torch.float32):
        entry, path = self.index["vaes"][name], self.scratch_directory / f"vae-{name}.pth"
        if not path.exists():
            weights = generate_seeded_weights(entry["salt"], self.read_json(entry["keys"]))
            assert entry.get("sha256") in (None, _update_digest(hashlib.sha256(), weights).hexdigest())
            torch.save({"vae": weights}, path)
        widths = VaeShape.widths[: entry["stride"].bit_length()]
        return load_vae(path, VaeShape(entry["channels"], widths), self.device, dtype)
