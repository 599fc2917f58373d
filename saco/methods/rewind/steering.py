"""Removing appearances and styles, by sampling an image again with replacement prompts in their regions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from saco.books.gate import select_probe_scales
from saco.books.masks import Mask, compute_padding_cells, dilate_mask
from saco.core.images import Grid
from saco.engine.hooks import UNCONDITIONAL, Hooks, Step
from saco.engine.loop import SteeringBranches
from saco.engine.pyramid import Pyramid
from saco.prompts.concept import Concept

# By kind of concept, the fraction of a token's area that must be in a region for it to follow the replacement prompt.
MIN_REGION_COVERAGE = {"appearance": 0.1, "style": 0.5}
LAYER_ORDER = ("style", "appearance")  # a later layer overrides an earlier one
REGION_PADDING = 2  # around the region of an appearance, in twelfths of the image
MAX_CENTRE_OFFSET = 0.19  # of a region that counts as centred, as a fraction of the image's width


@dataclass(frozen=True)
class InpaintRegion:
    """The region of one concept in one image."""

    concept: Concept
    mask: Mask  # h x w, on the last scale's grid
    failed_attempts: int = 0
    is_reworded: bool = False  # the words that requested this style were deleted from the prompt

    @property
    def padded_mask(self) -> Mask:
        """The cells that inpainting may change. A subject can be generated slightly outside `mask`."""
        if not self.concept.subject:
            return self.mask
        height, width = self.mask.shape
        return dilate_mask(self.mask, compute_padding_cells(REGION_PADDING, (height, width)))

    @property
    def replacement_prompt(self) -> str:
        prompts = self.concept.replacement_prompts
        if not self.concept.subject:
            return prompts[self.failed_attempts % len(prompts)]
        # A prompt with a single subject puts it in the centre of the image, wherever the region is.
        single_subject_prompt, two_subject_prompt = prompts
        columns, width = self.mask.nonzero()[1], self.mask.shape[1]
        is_off_centre = abs((columns.mean() + 0.5) / width - 0.5) > MAX_CENTRE_OFFSET
        spans_full_width = len(set(columns)) == width
        return two_subject_prompt if is_off_centre or spans_full_width else single_subject_prompt

    def is_active(self, scale: int, coarse_scale_count: int) -> bool:
        """Return whether the region follows its replacement prompt at `scale`."""
        if self.is_reworded and self.failed_attempts == 0:
            return False
        if self.concept.style:
            # The first scales determine a style. The later ones must follow the prompt, to generate its objects.
            return scale <= coarse_scale_count * (2 + self.failed_attempts) // 4
        return True


Layer = list[InpaintRegion]  # the regions of one image that share a replacement prompt, and therefore a branch


def _group_into_layers(regions: Sequence[InpaintRegion]) -> list[Layer]:
    layers: dict[str, Layer] = {}
    for region in sorted(regions, key=lambda region: LAYER_ORDER.index(region.concept.kind)):
        layers.setdefault(region.replacement_prompt, []).append(region)
    return list(layers.values())


def _compute_last_replacement_scale(grids: Sequence[Grid]) -> int:
    """Return the last scale at which replacement prompts run.

    Finer scales only add detail, which the unconditional branch provides at no extra cost.
    """
    return (select_probe_scales(grids)[0] + len(grids)) // 2


class SteeringHooks(Hooks):
    """The hooks that steer a batch, given each image's `regions`, and the latent and first token of its draft.

    Inside a region, `mix` selects the logits of the replacement prompt. Outside, `edit` sets the coarse tokens to those
    that reconstruct the draft.
    """

    reads_states = True

    def __init__(
        self, pyramid: Pyramid, regions: Sequence[Sequence[InpaintRegion]], draft_latents: Tensor, first_tokens: Tensor
    ) -> None:
        self._first_tokens = first_tokens.to(draft_latents.device)
        self._pyramid, self._regions, self._draft_latents = pyramid, regions, draft_latents
        self._rows = list(range(len(regions)))
        self._layers = [_group_into_layers(image_regions) for image_regions in regions]
        self._coarse_scale_count = select_probe_scales(pyramid.grids)[0] - 1  # the scales that the first probe reads

        prompts_by_branch = {}
        for layer_index in range(max(map(len, self._layers))):
            # An image with fewer layers repeats its last prompt, whose logits `mix` then ignores.
            layers = [image_layers[min(layer_index, len(image_layers) - 1)] for image_layers in self._layers]
            prompts_by_branch[f"replacement {layer_index}"] = [layer[0].replacement_prompt for layer in layers]
        self.steering_branches = SteeringBranches(prompts_by_branch, _compute_last_replacement_scale(pyramid.grids))

    def mix(self, step: Step, logits: Tensor) -> Tensor:
        rows, unconditional_logits = self._rows, step.logits[UNCONDITIONAL]
        # A subject may be generated slightly outside its region, where the prompt would restore the appearance.
        padding = compute_padding_cells(REGION_PADDING, self._pyramid.grids[-1])
        padded_masks = [dilate_mask(self._merge_subject_masks(row), padding) for row in rows]
        is_near_subject = self._compute_coverage(padded_masks, step.scale) >= 0.5
        logits = torch.where(is_near_subject[..., None], unconditional_logits, logits)

        for layer_index, branch in enumerate(self.steering_branches.texts):
            replacement_logits = step.compute_guided_logits(branch) if branch in step.logits else unconditional_logits
            is_in_layer = self._select_layer_tokens(rows, layer_index, step.scale)
            logits = torch.where(is_in_layer[..., None], replacement_logits, logits)
        return logits

    def edit(self, step: Step, tokens: Tensor) -> Tensor:
        if step.scale > self._coarse_scale_count:
            return tokens
        rows, pyramid = self._rows, self._pyramid
        masks = [self._merge_masks(self._regions[row]) for row in rows]
        draft_latents = self._draft_latents
        latents = step.memory.get(self, torch.zeros_like(draft_latents))

        # Each bit is the sign of an area-weighted sum: the residual to the draft outside the regions, and the sampled
        # code inside. A token on the boundary thus carries the draft's surroundings into the region.
        is_outside = F.interpolate(torch.tensor(~np.stack(masks)[:, None]).to(draft_latents), draft_latents.shape[2:])
        outside_term = pyramid.pool_features(is_outside * (draft_latents - latents), step.scale - 1)
        inside_term = self._compute_coverage(masks, step.scale) * pyramid.to_codes(tokens)
        blended_tokens = outside_term + inside_term > 0

        # A subject must be generated again, so every token that overlaps it keeps its sampled value.
        overlaps_subject = self._compute_coverage([self._merge_subject_masks(row) for row in rows], step.scale) > 0
        if step.scale == 1:
            # The first token stays the draft's, or the replacement prompt would choose another scene. That token also
            # sets the style, so it is not kept in an image from which a style is removed.
            has_style = torch.tensor([any(region.concept.style for region in self._regions[row]) for row in rows])
            keeps_draft_token = overlaps_subject & ~has_style.view(-1, 1, 1, 1).to(overlaps_subject)
            tokens = torch.where(keeps_draft_token, self._first_tokens, tokens)
        tokens = torch.where(overlaps_subject, tokens, blended_tokens)
        step.memory[self] = latents + pyramid.compute_residual(tokens)
        return tokens

    def _select_layer_tokens(self, rows: list[int], layer_index: int, scale: int) -> Tensor:
        """Return the tokens that follow the replacement prompt of one layer: bool B x h x w x 1."""
        masks, min_coverages = [], []
        for row in rows:
            layer = self._layers[row][layer_index] if layer_index < len(self._layers[row]) else []
            active_regions = [region for region in layer if region.is_active(scale, self._coarse_scale_count)]
            masks.append(self._merge_masks(active_regions))
            min_coverages.append(MIN_REGION_COVERAGE[active_regions[0].concept.kind] if active_regions else 1)
        thresholds = torch.tensor(min_coverages).to(self._draft_latents).view(-1, 1, 1, 1)
        return self._compute_coverage(masks, scale) >= thresholds

    def _compute_coverage(self, masks: Sequence[Mask], scale: int) -> Tensor:
        """Return the fraction of each token's area that is in its image's mask: B x h x w x 1."""
        stacked_masks = torch.tensor(np.stack(masks)[:, None]).to(self._draft_latents)
        return F.adaptive_avg_pool2d(stacked_masks, self._pyramid.grids[scale - 1]).permute(0, 2, 3, 1)

    def _merge_masks(self, regions: Sequence[InpaintRegion]) -> Mask:
        return np.any([np.zeros(self._pyramid.grids[-1], bool), *(region.mask for region in regions)], axis=0)

    def _merge_subject_masks(self, row: int) -> Mask:
        return self._merge_masks([region for region in self._regions[row] if region.concept.subject])
