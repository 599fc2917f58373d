"""A small model with seeded weights, saved in the official file formats."""

import json
from dataclasses import asdict, replace

import torch

from saco.engine.specs import ModelSpec
from saco.infinity.schedules import Schedule
from saco.infinity.transformer import Transformer, TransformerShape
from saco.infinity.vae import Vae, VaeShape
from support.seeded import generate_seeded_weights, get_weight_shapes

SPEC = ModelSpec(
    name="tiny",
    transformer=TransformerShape(width=32, depth=2, heads=2, chunks=2, bits=16, text_channels=512),
    vae=VaeShape(16, (8, 8, 8), blocks=1, groups=2),
    transformer_file="infinity.pth",
    vae_file="vae.pth",
    schedule=Schedule(((1, 1), (2, 2), (4, 4), (6, 6)), (12, 12)),
    text_encoder="google/flan-t5-small",
)


def write_model(directory, salt="tiny", **changes):
    spec = replace(SPEC, **changes)
    directory.mkdir(parents=True, exist_ok=True)
    torch.save(
        generate_seeded_weights(salt, get_weight_shapes(Transformer, spec.transformer)),
        directory / spec.transformer_file,
    )
    torch.save({"vae": generate_seeded_weights(salt, get_weight_shapes(Vae, spec.vae))}, directory / spec.vae_file)
    (directory / "model.json").write_text(json.dumps(asdict(spec)))
    return directory
