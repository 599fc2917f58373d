"""The code that weight-editing methods share."""

import numpy as np
import pytest
import torch
from support.tiny import write_model

import saco
from saco import SacoError
from saco.methods.finetuning.tuning import add_change
from saco.methods.training import Training


def test_recomputing_activations_does_not_change_gradients(tmp_path):
    model, gradients = saco.load(write_model(tmp_path), device="cpu"), []
    transformer = model.backbone.transformer.requires_grad_()
    for recompute in (False, True):
        transformer.recompute = recompute
        conditioning = transformer.compute_conditioning(model.backbone.text.encode(["a"]))
        logits = transformer(conditioning, model.spec.schedule, [torch.ones(1, 4, 16)])
        gradients.append(torch.autograd.grad(logits.square().sum(), transformer.blocks[0].sa.mat_qkv.weight)[0])
    assert torch.allclose(*gradients) and gradients[0].any()


def test_small_changes_survive_bf16_on_average():
    weight = torch.full((100_000,), 0.02).bfloat16()
    assert torch.equal(weight + 1e-5, weight)
    applied_change = add_change(weight, torch.full((100_000,), 1e-5).half()).float() - weight.float()
    assert applied_change.mean() == pytest.approx(1e-5, rel=0.05)
    assert torch.equal(add_change(-weight, torch.zeros(100_000)), -weight)


def test_weights_that_change_nothing_or_belong_to_another_model_are_rejected(tiny, mini):
    method = saco.EVAR({"head.bias": np.zeros(32, np.float16)}, tiny.identity, "church", Training())
    with pytest.raises(SacoError, match="erase nothing"):
        tiny.generate(["a"], method=method)
    with pytest.raises(SacoError, match=tiny.identity[:8]):
        mini.generate(["a"], method=method)
