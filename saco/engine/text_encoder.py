"""Encodes prompts with T5, and maps between their characters and text tokens."""

import json
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from saco.core.digests import hash_text
from saco.core.errors import SacoError, wrap_load_errors
from saco.core.job_context import get_job_context
from saco.core.kernels import replace_linear_layers, select_attention_kernels
from saco.core.names import find_phrase, has_overlap
from saco.core.weights import compute_weights_fingerprint
from saco.infinity.transformer import MAX_TEXT_TOKENS

# The warning quotes no text, since the encoder does not know whether a prompt is sensitive or private.
UNKNOWN_TOKEN_WARNING = (
    "A prompt has characters outside the text encoder's vocabulary, which the model reads as <unk>. "
    "model.backbone.text.find_unknown_characters(prompt) lists them."
)


class TextEncoder:
    """A frozen T5 encoder from the hub or a directory. It is loaded on first use."""

    def __init__(
        self, source: str, device: torch.device, dtype: torch.dtype = torch.float32, channels: int | None = None
    ) -> None:
        self.source, self.device, self.dtype, self.channels = source, device, dtype, channels
        self._warning_enabled = True
        # The cache key is the whole batch, so that rounding never depends on what was encoded earlier.
        self._encode_cached = lru_cache(maxsize=64)(self._encode_batch)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        with wrap_load_errors(f"the text encoder {self.source}"):
            return AutoTokenizer.from_pretrained(
                self.source, legacy=True, padding_side="right", trust_remote_code=False
            )

    @cached_property
    def _network(self) -> Any:
        from transformers import T5EncoderModel
        from transformers.utils import logging

        class Encoder(T5EncoderModel):
            _keys_to_ignore_on_load_unexpected = ["decoder", "lm_head"]

        logging.disable_progress_bar()
        with wrap_load_errors(f"the text encoder {self.source}"):
            loaded: Any = Encoder.from_pretrained(
                self.source, dtype=self.dtype, weights_only=True, output_loading_info=True
            )
        network, loading_info = loaded
        if loading_info["missing_keys"]:
            raise SacoError(f"The text encoder {self.source} lacks the key {min(loading_info['missing_keys'])}.")
        width = network.config.d_model
        if self.channels not in (None, width):
            raise SacoError(f"The text encoder {self.source} has {width} channels; the model expects {self.channels}.")
        replace_linear_layers(network)
        return network.to(self.device).eval().requires_grad_(False)

    def _tokenize(self, prompts: str | list[str], **options: Any) -> Any:
        return self._tokenizer(prompts, truncation=True, max_length=MAX_TEXT_TOKENS, **options)

    def encode(self, prompts: Sequence[str]) -> list[Tensor]:
        """Return each prompt's fp32 features, tokens x channels, with the end token and without padding."""
        features, has_unknown_tokens = self._encode_cached(tuple(dict.fromkeys(prompts)))
        if has_unknown_tokens and self._warning_enabled:
            warnings.warn(UNKNOWN_TOKEN_WARNING, UnicodeWarning, stacklevel=1)
            # Python shows a warning once per process, but each job of a study's worker needs it in its record.
            job_warnings = get_job_context().warnings
            if UNKNOWN_TOKEN_WARNING not in job_warnings:
                job_warnings.append(UNKNOWN_TOKEN_WARNING)
        return [features[prompt] for prompt in prompts]

    @torch.inference_mode(False)  # training uses the features too
    @torch.no_grad()
    def _encode_batch(self, prompts: tuple[str, ...]) -> tuple[dict[str, Tensor], bool]:
        """Return the features by prompt, and whether any prompt has an unknown token."""
        batch = self._tokenize(list(prompts), padding=True, return_tensors="pt")
        lengths = batch.attention_mask.sum(1).tolist()
        ids, mask = batch.input_ids.to(self.device), batch.attention_mask.to(self.device)
        with select_attention_kernels(self.device, cudnn=False):
            states = self._network(input_ids=ids, attention_mask=mask).last_hidden_state
        features = {
            prompt: padded_features[:length].to(torch.float32, copy=True)
            for prompt, padded_features, length in zip(prompts, states, lengths, strict=True)
        }
        return features, bool((batch.input_ids == self._tokenizer.unk_token_id).any())

    def find_unknown_characters(self, prompt: str) -> list[str]:
        """Return the distinct substrings of `prompt` that the tokenizer maps to <unk>, in order."""
        encoding = self._tokenize(prompt, return_offsets_mapping=True)
        tokens = zip(encoding.input_ids, encoding.offset_mapping, strict=True)
        unknown_id = self._tokenizer.unk_token_id
        return list(dict.fromkeys(prompt[start:end] for token_id, (start, end) in tokens if token_id == unknown_id))

    @contextmanager
    def suppress_warning(self) -> Iterator[None]:
        """Omit `UNKNOWN_TOKEN_WARNING`, for a caller that reports the affected prompts itself."""
        was_enabled, self._warning_enabled = self._warning_enabled, False
        try:
            yield
        finally:
            self._warning_enabled = was_enabled

    def compute_fingerprint(self) -> str:
        """Identify the weights and the vocabulary, whatever their location, device and precision."""
        vocabulary = json.dumps(self._tokenizer.get_vocab(), sort_keys=True)
        return hash_text(compute_weights_fingerprint(self._network, dtype=torch.float16) + vocabulary)[:16]

    def get_token_spans(self, prompt: str) -> list[tuple[int, int]]:
        """Return the character span of each text token. The end token has an empty span."""
        return [tuple(span) for span in self._tokenize(prompt, return_offsets_mapping=True).offset_mapping]

    def find_phrase_tokens(self, prompt: str, phrase: str) -> list[int]:
        """Return the indices of the text tokens that overlap an occurrence of `phrase` in `prompt`."""
        phrase_spans = find_phrase(prompt, phrase)
        return [index for index, span in enumerate(self.get_token_spans(prompt)) if has_overlap(span, phrase_spans)]
