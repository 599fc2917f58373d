"""Compares the engine with outputs of the official code."""

import json
import re
from pathlib import Path

import pytest
import torch
from support.golden_outputs import compute_outputs
from support.seeded import get_weight_shapes

from saco.engine.specs import RELEASED_MODELS
from saco.infinity.schedules import SCALES_BY_SIZE, official_schedule
from saco.infinity.transformer import Transformer
from saco.infinity.vae import Vae, VaeShape

MANIFESTS = Path(__file__).parent / "manifests"
INPUTS = {"text", "negative", "path.bits", "decode.latent", "encode.image", "quantise.latent", "logits"}
NOT_COMPARED = {"sampled.bits"}  # sampled by torch.multinomial, whereas our noise depends on the seed and position
TOLERANCES = {
    r"bits$": 0,
    r"u8$": 1,
    r"logits_mixed|margin": 1e-3,
    r"logits_|^debug\.|image$|latent$": 1e-4,
    r"inputs$|features$|xattn|^probs": 1e-5,
}


def assert_matches_reference(golden, case, reference):
    computed = compute_outputs(golden, case, reference)
    expected = reference.keys() - INPUTS - NOT_COMPARED
    assert expected and expected <= computed.keys()
    for name in sorted(expected):
        tolerance = next(value for pattern, value in TOLERANCES.items() if re.search(pattern, name))
        assert computed[name].shape == reference[name].shape, name
        difference = (computed[name].float() - reference[name].float()).abs()
        assert difference.max() <= tolerance, name
        if name.endswith("u8"):
            assert (difference > 0).float().mean() < 0.01, name


def test_outputs_match_the_reference(golden, case):
    assert_matches_reference(golden, case, golden.load_tensors(case))


def load_small_case(golden, network):
    """Return the name and tensors of the first case whose `network` is a "vae", or a narrow "model"."""
    for name, case in golden.index["cases"].items():
        if network in case and (network == "vae" or golden.index["models"][case["model"]]["width"] < 500):
            return name, golden.load_tensors(name)
    pytest.skip("this directory has no small case")


@pytest.mark.parametrize(("network", "key"), [("model", "path.logits_cond"), ("vae", "decode.image")])
def test_bf16_stays_near_the_reference(golden, network, key):
    case, tensors = load_small_case(golden, network)
    if key not in tensors:
        pytest.skip(f"the case {case} has no {key}")
    reference = {name: tensor for name, tensor in tensors.items() if name in INPUTS or name == key}
    reference.pop("encode.image", None)
    error = compute_outputs(golden, case, reference, torch.bfloat16)[key] - reference[key]
    # The official code's use of bf16 gives an rms error of about 0.009.
    assert 1e-4 < error.square().mean().sqrt() < 0.02


def test_schedules_match_the_official_tables(golden):
    if not (golden.path / "schedules.json").exists():
        pytest.skip("this directory has no schedules.json")
    for ratio, expected in golden.read_json("schedules.json").items():
        for size, count in SCALES_BY_SIZE.items():
            schedule = official_schedule(size, float(ratio))
            assert list(map(list, schedule.grids)) == expected["scales"][:count]
            positions = list(zip(expected["rope_rows"], expected["rope_cols"], strict=True))
            assert [schedule.compute_rope_positions(index) for index in range(count)] == positions[:count]


RELEASED_SHAPES = {
    "infinity_2b_reg": (Transformer, RELEASED_MODELS["infinity-2b"].transformer),
    "infinity_125M_256x256": (Transformer, RELEASED_MODELS["infinity-125m"].transformer),
    "infinity_8b": (Transformer, RELEASED_MODELS["infinity-8b"].transformer),
    **{Path(spec.vae_file).stem: (Vae, spec.vae) for spec in RELEASED_MODELS.values()},
    **{f"infinity_vae_d{channels}": (Vae, VaeShape(channels)) for channels in (24, 32, 64)},
}


@pytest.mark.parametrize("manifest", sorted(path.stem for path in MANIFESTS.iterdir()))
def test_keys_and_shapes_equal_the_manifest(manifest):
    manifest_shapes = json.loads((MANIFESTS / f"{manifest}.json").read_text())
    weight_shapes = {key: shape for key, shape in manifest_shapes.items() if not key.endswith("lfq.mask")}
    assert get_weight_shapes(*RELEASED_SHAPES[manifest]) == weight_shapes
