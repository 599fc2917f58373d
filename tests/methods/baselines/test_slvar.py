"""SLVAR, against the paper's formulas."""

import numpy as np
import pytest
import torch

import saco
from saco.engine.hooks import PROMPT, UNCONDITIONAL, Step
from saco.methods.baselines.slvar import SLVAR_PRESETS, Guidance


@pytest.mark.parametrize("guidance", [*SLVAR_PRESETS.values(), Guidance(2, 1, 0.3, 0.5, 0.25)])
def test_the_mixed_logits_follow_the_formulas(guidance):
    method, memory, cfg = saco.SLVAR("church", guidance), {}, 2.5
    velocity, rng = np.zeros((1, 1, 1, 2, 2)), np.random.default_rng(0)
    for scale, side in enumerate((1, 2, 3, 4, 6), start=1):
        prompt, unconditional, concept = branch_logits = rng.normal(size=(3, 1, side, side, 2, 2))
        difference = prompt - concept
        weight = np.where(difference < guidance.threshold, np.minimum(guidance.strength * abs(difference), 1), 0)
        safety_guidance = weight * (concept - unconditional)
        nearest = np.arange(side) * velocity.shape[1] // side
        velocity = velocity[:, nearest][:, :, nearest]
        applied = 0 if scale <= guidance.warmup else safety_guidance + guidance.momentum * velocity
        velocity = guidance.decay * velocity + (1 - guidance.decay) * safety_guidance

        logits = dict(zip((PROMPT, UNCONDITIONAL, *method.branches), torch.tensor(branch_logits), strict=True))
        guided = torch.tensor(unconditional + cfg * (prompt - unconditional))
        mixed = method.mix(Step(scale, cfg, logits, memory), guided)
        assert np.allclose(mixed, unconditional + cfg * (prompt - unconditional - applied))
