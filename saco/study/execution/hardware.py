"""Resolves a job's device, precisions and hub revisions on the machine that runs it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from saco.core.devices import DTYPES, select_device, select_dtype, select_scorer_dtype
from saco.core.hub import HubFiles, find_cached_snapshot, get_weight_digests
from saco.engine.model_files import find_model_directory, find_text_encoder, read_model_spec
from saco.engine.specs import HUB_REPOSITORY, RELEASED_MODELS
from saco.study.config.sections import BackboneConfig, Scorers
from saco.study.execution.runtime import Runtime

PRECISION_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ResolvedValues(NamedTuple):
    """The fields of the same names in a `JobRecord`."""

    runtime: Runtime
    hub_revisions: dict[str, str]
    gpu_name: str | None


def _list_backbone_repositories(backbone: BackboneConfig, source: str) -> Iterator[str]:
    if directory := find_model_directory(source):
        default_encoder = find_text_encoder(directory, read_model_spec(directory).text_encoder)
    else:
        default_encoder = RELEASED_MODELS[source.lower()].text_encoder
        yield HUB_REPOSITORY
    if not Path(encoder := backbone.text_encoder or default_encoder).is_dir():
        yield encoder


def _list_scorer_repositories(scorers: Scorers) -> Iterator[str]:
    import open_clip  # slow to import, and needed only by jobs that load it anyway

    clip = scorers.clip
    if clip.model.startswith("hf-hub:"):
        yield clip.model.removeprefix("hf-hub:")
    elif repository := open_clip.get_pretrained_cfg(clip.model, clip.pretrained or "").get("hf_hub"):
        yield repository.rpartition("/")[0]
    for rater in scorers.raters.values():
        yield from (file.repository for file in rater.resolve_plugin().list_model_files() if isinstance(file, HubFiles))


def resolve_on_this_machine(arguments: Mapping[str, Any]) -> ResolvedValues:
    """Resolve the `backbone`, `scorers` and `device` among a stage's `arguments`. Uncached hub models are omitted."""
    arguments = arguments.get("needs", arguments)  # the `check` stage nests them
    backbone = BackboneConfig.model_validate(arguments["backbone"]) if "backbone" in arguments else None
    device = select_device(backbone.device if backbone else arguments.get("device"))
    runtime = {"backbone.device": device.type}
    repositories: list[str] = []
    if backbone and backbone.source:
        runtime["backbone.precision"] = PRECISION_NAMES[select_dtype(backbone.precision, device)]
        repositories += _list_backbone_repositories(backbone, backbone.source)
    if "scorers" in arguments:
        scorers = Scorers.model_validate(arguments["scorers"])
        precisions = {"clip": scorers.clip.precision}
        for name, rater in scorers.raters.items():
            if vars(rater).get("precision") == "fastest":
                precisions[name] = "fastest"
        for name, precision in precisions.items():
            runtime[f"scorers.{name}.precision"] = PRECISION_NAMES[select_scorer_dtype(precision, device)]
        repositories += _list_scorer_repositories(scorers)
    revisions = {}
    for repository in repositories:
        if snapshot := find_cached_snapshot(repository):
            revisions[repository] = snapshot.name
            runtime |= {f"{repository}/{file}": sha256 for file, sha256 in get_weight_digests(snapshot).items()}
    return ResolvedValues(runtime, revisions, torch.cuda.get_device_name(device) if device.type == "cuda" else None)
