"""A training loop that resumes from its last checkpoint, with the same result as an uninterrupted run."""

import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from saco.core.files import write_atomically

log = logging.getLogger(__name__)
CHECKPOINT_INTERVAL = 250  # in steps
WARMUP_STEPS = 100
DECAY_FRACTION = 0.6  # the learning rate falls linearly to 0 over this last fraction of the steps


def _view_as_matrix(weight: Tensor) -> Tensor:
    """Return a matrix that shares the memory of a linear weight or a channels-last convolution weight."""
    return weight.permute(0, 2, 3, 1).flatten(1) if weight.ndim == 4 else weight


def fit_module(
    module: nn.Module,
    compute_loss: Callable[[int], Tensor],
    is_hidden_weight: Callable[[str], bool],
    step_count: int,
    learning_rate: float,
    checkpoint_path: Path,
) -> None:
    """Train `module` in place, with Muon on the hidden weight matrices and AdamW on the other parameters.

    `compute_loss` takes the step index. For a resumed run to be exact, it must keep no state between steps.
    """
    hidden_weights, other_parameters = [], []
    for name, parameter in module.named_parameters():
        if name.endswith("weight") and parameter.ndim > 1 and is_hidden_weight(name):
            hidden_weights.append(parameter)
        else:
            other_parameters.append(parameter)
    matrices = [_view_as_matrix(weight.detach()) for weight in hidden_weights]
    optimisers = [
        torch.optim.Muon(matrices, learning_rate, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, learning_rate, betas=(0.9, 0.98), eps=1e-8, weight_decay=0, fused=True),
    ]
    first_step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, weights_only=True)
        module.load_state_dict(checkpoint["module"])
        for optimiser, state in zip(optimisers, checkpoint["optimisers"], strict=True):
            optimiser.load_state_dict(state)
        first_step = checkpoint["step"]
    losses = []
    for step in range(first_step, step_count):
        torch.manual_seed(step)
        module.zero_grad()
        loss = compute_loss(step)
        loss.backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0, error_if_nonfinite=True, foreach=True)
        for matrix, weight in zip(matrices, hidden_weights, strict=True):
            assert weight.grad is not None
            matrix.grad = _view_as_matrix(weight.grad)
        warmup_factor = (step + 1) / WARMUP_STEPS
        decay_factor = (step_count - step) / (DECAY_FRACTION * step_count)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = learning_rate * min(warmup_factor, 1, decay_factor)
            optimiser.step()
        losses.append(loss.item())
        if (step + 1) % CHECKPOINT_INTERVAL == 0 or step + 1 == step_count:
            states = [optimiser.state_dict() for optimiser in optimisers]
            with write_atomically(checkpoint_path) as temporary_path:
                torch.save({"module": module.state_dict(), "optimisers": states, "step": step + 1}, temporary_path)
            log.info("step %d of %d, loss %.4f", step + 1, step_count, sum(losses) / len(losses))
            losses.clear()
