"""Caches the model in a worker process, so that consecutive jobs load it once."""

from functools import lru_cache

import torch

from saco.calibration.activations import ActivationCollector
from saco.engine.loading import load
from saco.engine.model import Model
from saco.engine.sampler import Sampler
from saco.study.config.sections import BackboneConfig


@lru_cache(maxsize=1)
@torch.random.fork_rng(devices=[])  # a job's random numbers must not depend on whether the model was cached
def load_model(config: BackboneConfig) -> Model:
    assert config.source is not None
    model = load(
        config.source,
        device=config.device,
        precision=config.precision,
        text_encoder=config.text_encoder,
    )
    model.batch_size = config.batch_size
    model.sampler = Sampler(config.cfg or model.spec.cfg, config.tau or model.spec.tau, config.top_p)
    return model


def get_model_identity(config: BackboneConfig) -> str:
    """Return the identity that a study's score files carry. A study of image files loads no model."""
    return load_model(config).identity if config.source else "images"


@lru_cache(maxsize=1)
def load_activation_collector(config: BackboneConfig) -> ActivationCollector:
    return ActivationCollector(load_model(config))
