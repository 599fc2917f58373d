"""Loads a model from the Hugging Face hub or a directory onto a device."""

from pathlib import Path

import torch

from saco.core.devices import get_total_memory, select_device, select_dtype, select_text_encoder_dtype
from saco.core.errors import SacoError
from saco.core.files import PathLike
from saco.core.weights import compute_weights_fingerprint
from saco.engine.backbone import Backbone
from saco.engine.cost import estimate_auxiliary_model_bytes
from saco.engine.model import Model
from saco.engine.model_files import find_model_directory, find_text_encoder, find_vae, read_model_spec
from saco.engine.sampler import Sampler
from saco.engine.specs import HUB_REPOSITORY, RELEASED_MODELS, ModelSpec
from saco.engine.text_encoder import TextEncoder
from saco.infinity.checkpoints import load_transformer, load_vae
from saco.infinity.schedules import Schedule
from saco.infinity.transformer import Transformer

CPU_MEMORY_BUDGET = 2**31  # bytes
USABLE_GPU_MEMORY_FRACTION = 0.9
MAX_BATCH_SIZE = 32


def list_hub_files(spec: ModelSpec) -> list[str]:
    """Return the patterns that match a released model's files, whether or not its transformer is sharded."""
    return [spec.transformer_file, f"{spec.transformer_file}/*", spec.vae_file]


def _download_model(spec: ModelSpec) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(HUB_REPOSITORY, allow_patterns=list_hub_files(spec)))
    except Exception as error:  # the hub client's errors share no base class
        raise SacoError(
            f"Could not fetch {spec.name} from {HUB_REPOSITORY} ({type(error).__name__}). "
            f"Put {spec.transformer_file} and {spec.vae_file} in a directory, and load that."
        ) from error


def locate_model(source: PathLike) -> tuple[ModelSpec, Path]:
    """Return the spec and the directory of a model name or path. A released model is downloaded if necessary."""
    directory = find_model_directory(source)
    if directory is None:
        spec = RELEASED_MODELS[str(source).lower()]
        return spec, _download_model(spec)
    return read_model_spec(directory), directory


def compute_memory_budget(spec: ModelSpec, transformer: Transformer) -> int:
    """Return the bytes that a batch may use.

    It depends on the GPU's total memory rather than its free memory, so all jobs on one GPU model use one batch size.
    """
    if transformer.device.type == "cpu":
        return CPU_MEMORY_BUDGET
    usable_bytes = int(USABLE_GPU_MEMORY_FRACTION * get_total_memory(transformer.device))
    weight_bytes = sum(parameter.nbytes for parameter in transformer.parameters())
    return usable_bytes - weight_bytes - estimate_auxiliary_model_bytes(spec)


def load(
    source: PathLike = "mini",
    *,
    device: str | torch.device | None = None,
    precision: str | None = None,
    text_encoder: PathLike | None = None,
    schedule: Schedule | None = None,
    sampler: Sampler | None = None,
    batch_size: int | None = None,
) -> Model:
    """Load a bundled, released or local model.

    - `source`: "mini", "wide", "infinity-2b", "infinity-125m", "infinity-8b", "infinity-8b-512" or a directory.
    - `device`: "cpu", "cuda" or "cuda:N". The default is a GPU if there is one.
    - `precision`: "fp32" or "bf16". The default is bf16 on a GPU that supports it.
    - `text_encoder`: a hub name or a directory, to use instead of the model's text encoder.
    - `schedule`: the token grids of another aspect ratio, from `saco.infinity.schedules.official_schedule`.
    - `sampler`: replaces the model's default guidance strength and temperature.
    - `batch_size`: the default is as many images as fit in the device's memory, up to 32.

    Returns the `Model`. Its text encoder is loaded on first use.
    """
    device = select_device(device)
    dtype = select_dtype(precision, device)
    if batch_size is not None and batch_size < 1:
        raise SacoError(f"batch_size must be at least 1, got {batch_size}.")
    spec, directory = locate_model(source)
    spec = spec.with_schedule(schedule or spec.schedule)
    vae = load_vae(find_vae(directory, spec.vae_file), spec.vae, device, dtype)
    transformer = load_transformer(directory / spec.transformer_file, spec.transformer, device, dtype)
    encoder = TextEncoder(
        str(text_encoder or find_text_encoder(directory, spec.text_encoder)),
        device,
        select_text_encoder_dtype(dtype, device),
        spec.transformer.text_channels,
    )
    identity = f"{spec.name}@{compute_weights_fingerprint(transformer, vae)}"
    return Model(
        spec=spec,
        backbone=Backbone(identity, transformer, encoder, spec.schedule, spec.pyramid),
        vae=vae,
        sampler=sampler or Sampler(spec.cfg, spec.tau),
        batch_size=batch_size or MAX_BATCH_SIZE,
        directory=directory,
        memory_budget=None if batch_size else compute_memory_budget(spec, transformer),
    )
