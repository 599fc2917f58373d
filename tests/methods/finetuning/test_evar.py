"""EVAR's loss and training."""

import pytest
import torch
from support.tiny import write_model

import saco
from saco.engine.hooks import PROMPT, UNCONDITIONAL
from saco.methods.finetuning.evar import EvarRecipe, compute_erasure_loss, select_trainable_parameters
from saco.methods.training import Training


def test_the_loss_weights_scales_equally():
    frozen_logits = torch.tensor([[1.0, 1, 1], [3, 3, 3], [2, 2, 2]])  # the target is 1 - 2 * (3 - 2) = -1
    assert compute_erasure_loss(torch.tensor([1.0, -1, 3]), frozen_logits, 2, [1, 2]) == (4 + (0 + 16) / 2) / 2


def test_layers_u_excludes_cross_attention(tiny):
    all_names = set(select_trainable_parameters(tiny.backbone.transformer, "a"))
    u_names = set(select_trainable_parameters(tiny.backbone.transformer, "u"))
    block = "block_chunks.0.module.0"
    assert {f"{block}.sa.mat_qkv.weight", f"{block}.ffn.fc1.bias", "head.weight"} <= u_names
    assert {f"{block}.ca.{name}.weight" for name in ("mat_q", "mat_kv", "proj")} <= all_names - u_names
    assert not all_names & {"cfg_uncond", f"{block}.ca_norm.weight", "lvl_embed.weight"}


def compute_first_logits(model, method=None):
    return model.start(["church"], [0], method).advance().logits


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_moves_a_copy_of_the_transformer_toward_the_target(tmp_path, precision):
    model = saco.load(write_model(tmp_path / "model"), device="cpu", precision=precision)
    logits = compute_first_logits(model)
    before, target = logits[PROMPT], logits[UNCONDITIONAL]  # at strength 1 the target is the unconditional branch
    materials = saco.Materials(["church"], weights=tmp_path / "evar.safetensors", load_model=lambda: model)
    EvarRecipe().learn(materials, Training("a", 30, 2e-3), materials.weights)
    after = compute_first_logits(model, EvarRecipe().build(materials))[PROMPT]
    assert (after - target).square().mean() < 0.5 * (before - target).square().mean()
    assert torch.equal(compute_first_logits(model)[PROMPT], before)
