"""Checks that bf16 on a device matches the official code's outputs, and this engine's in fp32 on the CPU."""

import copy
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.seeded_model import build_seeded_networks
from saco.engine.specs import ModelSpec
from saco.infinity.checkpoints import assign_transformer_weights, assign_vae_weights
from saco.infinity.transformer import Transformer
from saco.infinity.vae import Vae

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
CPU = torch.device("cpu")
MAX_RMS_ERROR = 0.02  # the official code's use of bf16 gives about 0.009


def _check_rms_error(name: str, actual: Tensor, expected: Tensor) -> None:
    error = (actual.cpu() - expected.cpu()).square().mean().sqrt()
    print(f"bf16 {name}: rms error {error:.4f}")
    if not error < MAX_RMS_ERROR:  # a NaN also fails
        raise SystemExit(
            f"bf16 is wrong on this device, so its timings are invalid. The rms error of {name} is {error:.4f}, "
            f"and must be less than {MAX_RMS_ERROR}."
        )


def check_goldens(device: torch.device) -> None:
    """Compare bf16 outputs on `device` with the stored outputs of the official code."""
    sys.path.append(str(TESTS_DIRECTORY))
    from support.golden import GoldenDirectory
    from support.golden_outputs import compute_outputs

    for case, output_key, input_keys in (
        ("square", "path.logits_cond", ("text", "path.bits")),
        ("vae_d32", "decode.image", ("decode.latent",)),
    ):
        with tempfile.TemporaryDirectory() as directory:
            goldens = GoldenDirectory(TESTS_DIRECTORY / "parity" / "golden", Path(directory), device)
            tensors = {key: goldens.load_tensors(case)[key] for key in (output_key, *input_keys)}
            actual = compute_outputs(goldens, case, tensors, torch.bfloat16)[output_key]
            _check_rms_error(f"{output_key} against the goldens", actual, tensors[output_key])


def _compute_outputs(
    spec: ModelSpec, networks: tuple[Transformer, Vae], device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the teacher-forced logits of every scale, and the decoded image, for seeded random token maps."""
    transformer, vae = copy.deepcopy(networks)
    assign_transformer_weights(transformer, transformer.state_dict(), device, dtype)
    assign_vae_weights(vae, vae.state_dict(), device, dtype)
    torch.manual_seed(0)
    with torch.inference_mode():
        text = torch.randn(12, spec.transformer.text_channels).to(device)
        token_maps = [(torch.rand(1, *grid, spec.transformer.bits) < 0.5).to(device) for grid in spec.grids]
        conditioning = transformer.compute_conditioning([text, text[:7]])
        cache = transformer.create_cache(2, spec.grids)
        logits = [transformer(conditioning, spec.schedule, [], 0, cache)]
        for scale_index, scale_input in enumerate(spec.pyramid.compute_scale_inputs(token_maps), start=1):
            logits.append(transformer(conditioning, spec.schedule, [scale_input.repeat(2, 1, 1)], scale_index, cache))
        return torch.cat(logits, 1), vae.decode(spec.pyramid.compute_features(token_maps))


def check_full_size(spec: ModelSpec, device: torch.device) -> None:
    """Compare bf16 on `device` with fp32 on the CPU, for two blocks at the shapes of `spec`.

    The golden cases are too small to select the kernels that the benchmarks time.
    """
    spec = replace(spec, transformer=replace(spec.transformer, depth=2, chunks=1))
    networks = build_seeded_networks(spec, CPU)
    logits, image = _compute_outputs(spec, networks, device, torch.bfloat16)
    expected_logits, expected_image = _compute_outputs(spec, networks, CPU, torch.float32)
    _check_rms_error("logits at full size against the CPU", logits, expected_logits)
    _check_rms_error("image at full size against the CPU", image, expected_image)
