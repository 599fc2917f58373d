"""A model with a released model's shapes and random weights. Timings do not depend on the weights' values."""

import re
import zlib
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchEncoding, T5Config, T5EncoderModel

from saco.core.devices import select_text_encoder_dtype
from saco.core.kernels import replace_linear_layers
from saco.engine.backbone import Backbone
from saco.engine.loading import locate_model
from saco.engine.model import Model
from saco.engine.sampler import Sampler
from saco.engine.specs import RELEASED_MODELS, ModelSpec
from saco.engine.text_encoder import TextEncoder
from saco.infinity.checkpoints import assign_transformer_weights, assign_vae_weights
from saco.infinity.transformer import Transformer
from saco.infinity.vae import Vae

PROMPT_WORDS = "a photo of a church on a green hill beside a winding river under a clear evening sky with birds".split()
# The shapes of flan-t5-xl and flan-t5-small, by width.
T5_SHAPES: dict[int, dict[str, Any]] = {
    2048: {"d_ff": 5120, "num_layers": 24, "num_heads": 32},
    512: {"d_ff": 1024, "num_layers": 8, "num_heads": 6},
}


class WordEncoder(TextEncoder):
    """A T5 encoder with random weights, and a tokenizer with one token per word."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__("seeded", device, dtype)
        self._encode_cached = lru_cache(maxsize=0)(self._encode_batch)  # so that timings include text encoding
        self._tokenizer = SimpleNamespace(unk_token_id=-1, get_vocab=dict)  # no word maps to the unknown token
        with device:
            config = T5Config(d_model=width, feed_forward_proj="gated-gelu", **T5_SHAPES[width])
            self._network = T5EncoderModel(config).eval().requires_grad_(False)
            torch.nn.Module.to(self._network, dtype)
        replace_linear_layers(self._network)

    def _tokenize(self, prompts: str | list[str], **options: Any) -> Any:
        rows = [[2 + zlib.crc32(word.encode()) % 32000 for word in prompt.split()] + [1] for prompt in prompts]
        ids = pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
        return BatchEncoding({"input_ids": ids, "attention_mask": (ids > 0).long()})

    def get_token_spans(self, prompt: str) -> list[tuple[int, int]]:
        return [*(word.span() for word in re.finditer(r"\S+", prompt)), (0, 0)]


def build_prompts(count: int) -> list[str]:
    """Return `count` prompts whose lengths vary from 8 to 20 words."""
    return [" ".join(PROMPT_WORDS[: 8 + 5 * index % 13]) for index in range(count)]


def resolve_spec(model_name: str) -> ModelSpec:
    """Return the spec of a released model, a bundled model or a model directory, without downloading weights."""
    return RELEASED_MODELS.get(model_name) or locate_model(model_name)[0]


def build_seeded_networks(spec: ModelSpec, device: torch.device) -> tuple[Transformer, Vae]:
    torch.manual_seed(0)
    with device:
        transformer, vae = Transformer(spec.transformer), Vae(spec.vae)
    # Without unit residual gains and a higher attention scale, an attention error would barely change the logits.
    for block in transformer.blocks:
        block.ada_gss.data[:, :, :2] = 1
        block.sa.scale_mul_1H11.data += 1
    return transformer, vae


def build_seeded_model(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> Model:
    transformer, vae = build_seeded_networks(spec, device)
    assign_transformer_weights(transformer, transformer.state_dict(), device, dtype)
    assign_vae_weights(vae, vae.state_dict(), device, dtype)
    text_encoder = WordEncoder(spec.transformer.text_channels, device, select_text_encoder_dtype(dtype, device))
    backbone = Backbone("seeded@0", transformer, text_encoder, spec.schedule, spec.pyramid)
    return Model(replace(spec, name="seeded"), backbone, vae, Sampler(), 1, Path())
