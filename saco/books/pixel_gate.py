"""Classifying finished images by their pixels, whatever prompt or tokens produced them."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.books.gate import PIXEL_TOP_K_CELLS, Gate, GateEvaluator, pool_features
from saco.core.images import Grid, RgbImage
from saco.engine.backbone import Backbone
from saco.engine.loop import ImageCodec
from saco.engine.teacher_forcing import read_hidden_states, read_image_states

MIN_PIXEL_SCALE_TOKENS = 500  # a grid of about 24 x 24, the finest that a probe reads


def select_pixel_scale(grids: Sequence[Grid]) -> int:
    """Return the scale at whose resolution a pixel gate reads an image: the first that is fine enough, or the last."""
    for scale, (height, width) in enumerate(grids, start=1):
        if height * width >= MIN_PIXEL_SCALE_TOKENS:
            return scale
    return len(grids)


class PixelEvaluator:
    """Encodes images, and evaluates one gate per concept on them.

    A concept's `pixel_gate` is used if it has one. A book of format 3 or 4 has none, so its image probe is used.
    """

    def __init__(self, gates: Sequence[Gate], device: torch.device) -> None:
        self._gate_count = len(gates)
        self._pixel_columns = [index for index, gate in enumerate(gates) if gate.pixel_gate]
        self._fallback_columns = [index for index, gate in enumerate(gates) if not gate.pixel_gate]
        pixel_gates = [gate.pixel_gate for gate in gates if gate.pixel_gate]
        self._pixel_evaluator = GateEvaluator(pixel_gates, device, PIXEL_TOP_K_CELLS)
        self._fallback_evaluator = GateEvaluator([gates[index] for index in self._fallback_columns], device)

    @torch.inference_mode()
    def compute_scores(
        self, backbone: Backbone, codec: ImageCodec, images: Sequence[RgbImage], bias_maps: Tensor | None = None
    ) -> tuple[NDArray[np.float64], Tensor]:
        """Return the scores, B x gates, and the logit maps on the last grid, B x gates x h x w.

        `images` have the model's size. A gate with several scales gives the score and map of its highest-scoring one.
        `bias_maps` have the shape of the logit maps, and raise the scores of a pixel gate's cells.
        """
        token_maps = codec.encode(images)
        scores = np.full((len(images), self._gate_count), -np.inf)
        logit_maps = torch.zeros(*scores.shape, *backbone.grids[-1], device=backbone.device)
        pixel_biases = None if bias_maps is None else bias_maps[:, self._pixel_columns]

        def keep_higher(columns: list[int], new_scores: NDArray[np.float64], new_maps: Tensor) -> None:
            is_higher = torch.from_numpy(new_scores > scores[:, columns]).to(backbone.device)[..., None, None]
            resized_maps = F.interpolate(new_maps.float(), backbone.grids[-1], mode="bilinear")
            logit_maps[:, columns] = torch.where(is_higher, resized_maps, logit_maps[:, columns])
            scores[:, columns] = np.maximum(scores[:, columns], new_scores)

        evaluator = self._pixel_evaluator
        for scale in evaluator.scales:
            states = read_image_states(backbone, token_maps, scale, evaluator.hidden_state_keys)
            keep_higher(self._pixel_columns, *evaluator.compute_scores(scale, pool_features(states), pixel_biases))
        evaluator = self._fallback_evaluator
        if evaluator.scales:
            for scale, states in read_hidden_states(
                backbone, token_maps, evaluator.scales, evaluator.hidden_state_keys
            ):
                keep_higher(self._fallback_columns, *evaluator.compute_scores(scale, pool_features(states)))
        return scores, logit_maps
