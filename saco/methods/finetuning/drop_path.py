"""Stochastic depth for fine-tuning, applied through forward hooks at the same layers as in Infinity's training code."""

from functools import partial

import torch
from torch import Tensor

from saco.infinity.transformer import Transformer


class DropPath:
    """Drops the self-attention and feed-forward updates of `transformer`, per sample, and rescales the others.

    The probability rises linearly from 0 in the first block to `rate` in the last. The hooks are never removed.
    """

    def __init__(self, transformer: Transformer, rate: float, seed: int) -> None:
        self._device, self._generator = transformer.device, torch.Generator().manual_seed(seed)
        self._keep_probabilities = 1 - torch.linspace(0, rate, len(transformer.blocks)).repeat_interleave(2)[:, None]
        self._multipliers = torch.ones_like(self._keep_probabilities)
        layers = [layer for block in transformer.blocks for layer in (block.sa, block.ffn)]
        if rate:
            for index, layer in enumerate(layers):
                layer.register_forward_hook(partial(self._scale_output, index))

    def _scale_output(self, index: int, layer: object, inputs: object, output: Tensor) -> Tensor:
        return output * self._multipliers[index, :, None, None].to(output)

    def sample_masks(self, batch_size: int) -> None:
        """Call before each forward pass. The masks then stay fixed while the backward pass recomputes blocks."""
        is_kept = torch.bernoulli(self._keep_probabilities.expand(-1, batch_size), generator=self._generator)
        self._multipliers = (is_kept / self._keep_probabilities).to(self._device)
