"""Checkpoints of the training loop."""

import pytest
import torch

from saco.mini.training import loop


def train_linear_layer(checkpoint_path, interrupted_step=None):
    """Return the trained weight, and the indices of the steps that ran."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(4, 4)
    steps = []

    def compute_loss(step):
        if step == interrupted_step:
            raise KeyboardInterrupt
        steps.append(step)
        return layer(torch.randn(8, 4)).square().mean()

    loop.fit_module(layer, compute_loss, lambda name: True, 6, 1.0, checkpoint_path)
    return layer.weight, steps


def test_resumed_training_equals_uninterrupted_training(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL", 2)
    with pytest.raises(KeyboardInterrupt):
        train_linear_layer(tmp_path / "interrupted.pt", interrupted_step=3)
    weight, steps = train_linear_layer(tmp_path / "interrupted.pt")
    expected_weight, _ = train_linear_layer(tmp_path / "uninterrupted.pt")
    assert steps == [2, 3, 4, 5]
    assert torch.equal(weight, expected_weight)
