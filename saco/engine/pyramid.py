"""Multi-scale residual quantization: converts between token maps and latent features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from saco.core.images import Grid


@dataclass(frozen=True)
class Pyramid:
    """Token maps are bool B x h x w x bits, and features are fp32 B x channels x H x W.

    One token covers `patch` x `patch` positions of the feature map; the 8B model has `patch` 2. A `scale_index` is
    an index into `grids`, counted from 0.
    """

    grids: tuple[Grid, ...]
    channels: int
    patch: int = 1

    def _get_latent_grid(self, scale_index: int) -> Grid:
        height, width = self.grids[scale_index]
        return height * self.patch, width * self.patch

    def _to_token_layout(self, latent: Tensor) -> Tensor:
        return F.pixel_unshuffle(latent, self.patch).permute(0, 2, 3, 1)

    def _resize_latent(self, latent: Tensor, scale_index: int) -> Tensor:
        return F.interpolate(latent, self._get_latent_grid(scale_index), mode="bilinear")

    def to_codes(self, tokens: Tensor) -> Tensor:
        """Map each bit to its quantized value, plus or minus 1 / sqrt(channels)."""
        return (tokens.float() * 2 - 1) / self.channels**0.5

    def pool_features(self, features: Tensor, scale_index: int) -> Tensor:
        """Average `features` over each token's area: float B x h x w x bits."""
        return self._to_token_layout(F.adaptive_avg_pool2d(features, self._get_latent_grid(scale_index)))

    def compute_residual(self, tokens: Tensor) -> Tensor:
        """Return the term that one token map adds to the features."""
        latent = F.pixel_shuffle(self.to_codes(tokens).permute(0, 3, 1, 2), self.patch)
        return self._resize_latent(latent, -1)

    def compute_features(self, token_maps: Sequence[Tensor]) -> Tensor:
        """Return the sum of the residuals of `token_maps`."""
        features = self.compute_residual(token_maps[0])
        for tokens in token_maps[1:]:
            features = features + self.compute_residual(tokens)
        return features

    def compute_scale_input(self, features: Tensor, scale_index: int) -> Tensor:
        """Return the transformer's input at one scale, from the earlier scales' `features`: B x tokens x bits."""
        return self._to_token_layout(self._resize_latent(features, scale_index)).flatten(1, 2)

    def compute_scale_inputs(self, token_maps: Sequence[Tensor]) -> list[Tensor]:
        """Return the teacher-forcing input of the scale that follows each of `token_maps`, up to the last scale."""
        inputs, features = [], torch.zeros(())
        for scale_index, tokens in enumerate(token_maps[: len(self.grids) - 1], start=1):
            features = features + self.compute_residual(tokens)
            inputs.append(self.compute_scale_input(features, scale_index))
        return inputs

    def quantize_latent(
        self, latent: Tensor, corrupt: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the target token map of each scale, and the token maps that were added to the features.

        They differ only where `corrupt` flips bits, which trains a model to correct its own errors at later scales.
        """
        features = torch.zeros_like(latent)
        target_maps, applied_maps = [], []
        for scale_index in range(len(self.grids)):
            target_map = self.pool_features(latent - features, scale_index) > 0
            applied_map = corrupt(target_map) if corrupt else target_map
            features = features + self.compute_residual(applied_map)
            target_maps.append(target_map)
            applied_maps.append(applied_map)
        return target_maps, applied_maps
