"""Erasing objects from a finished image, by sampling their regions again as a continuation of the surroundings."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from saco.books.masks import Mask
from saco.engine.backbone import Backbone
from saco.engine.hooks import Hooks, Step
from saco.engine.loop import Drawing
from saco.engine.pyramid import Pyramid
from saco.engine.request import GenerationRequest
from saco.engine.sampler import Sampler

EMPTY_SCENE_PROMPT = "an image of an empty scene"  # it names no setting, so it suits indoor and outdoor images
ROW_DISTANCE_WEIGHT = 3  # a cell prefers surroundings at its own height, which continues horizons and floors
_SETTING_PATTERN = re.compile(
    r"\b(?:in|inside|on|at)\s+(?!(?:front|top)\b)"
    r"(?:(?!(?:and|with|next|near|beside|by|in|on|at|as)\b)[^\W\d_]+ ?){1,3}",
    re.IGNORECASE,
)


def build_fill_prompt(prompt: str, excluded_words: Sequence[str]) -> str:
    """Return the empty scene, in the first setting ("in a kitchen") of `prompt` that has none of `excluded_words`."""
    excluded = {word.casefold() for text in excluded_words for word in text.split()}
    for match in _SETTING_PATTERN.finditer(prompt):
        setting = match[0].strip().lower()
        if excluded.isdisjoint(setting.casefold().split()):
            return f"{EMPTY_SCENE_PROMPT} {setting}"
    return EMPTY_SCENE_PROMPT


def to_latent_masks(masks: Sequence[Mask], latents: Tensor) -> Tensor:
    """Return `masks`, each h x w on the last grid, at the resolution of `latents`: float B x 1 x H x W."""
    return F.interpolate(torch.tensor(np.stack(masks)[:, None]).to(latents), latents.shape[2:])


def extend_surroundings(latents: Tensor, masks: Tensor) -> Tensor:
    """Replace each masked position of `latents` with the nearest unmasked one. A full mask changes nothing."""
    from scipy import ndimage  # slow to import, and reading a config imports every method

    extended = latents.clone()
    for row, mask in enumerate(masks[:, 0].bool().cpu().numpy()):
        if not mask.all():
            rows, columns = ndimage.distance_transform_edt(
                mask, sampling=(ROW_DISTANCE_WEIGHT, 1), return_distances=False, return_indices=True
            )
            extended[row] = latents[row][:, torch.tensor(rows), torch.tensor(columns)]
    return extended


class _ContinuationHooks(Hooks):
    """Holds the tokens outside `masks` to `latents`, so that the model fills the masks to match."""

    def __init__(self, pyramid: Pyramid, latents: Tensor, masks: Tensor) -> None:
        self._pyramid, self._masks = pyramid, masks
        self._targets = extend_surroundings(latents, masks)
        self._sampled_latents = torch.zeros_like(latents)

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        pyramid, scale_index = self._pyramid, step.scale - 1
        residuals = self._targets - self._sampled_latents
        if step.scale == 1:
            # The first token sets the scene, so it is that of the surroundings, if the image has any.
            has_surroundings = (self._masks.flatten(1) == 0).any(1).view(-1, 1, 1, 1)
            tokens = torch.where(has_surroundings, pyramid.pool_features(residuals, 0) > 0, tokens)
        else:
            # Each bit is the sign of an area-weighted sum: the residual outside the mask, and the sampled code inside.
            coverage = F.adaptive_avg_pool2d(self._masks, pyramid.grids[scale_index]).permute(0, 2, 3, 1)
            outside_term = pyramid.pool_features((1 - self._masks) * residuals, scale_index)
            tokens = outside_term + coverage * pyramid.to_codes(tokens) > 0
        self._sampled_latents = self._sampled_latents + pyramid.compute_residual(tokens)
        return tokens


def erase_objects(
    backbone: Backbone, sampler: Sampler, requests: Sequence[GenerationRequest], latents: Tensor, masks: Sequence[Mask]
) -> Tensor:
    """Return `latents`, B x channels x H x W, with each mask filled from its request's prompt and its surroundings.

    The surroundings constrain the fill, so it is sampled without guidance, at half the cost of an image.
    """
    latent_masks = to_latent_masks(masks, latents)
    hooks = _ContinuationHooks(backbone.pyramid, latents, latent_masks)
    fills = Drawing(backbone, requests, replace(sampler, cfg=1.0), hooks).finish().features
    return torch.where(latent_masks.bool(), fills, latents)
