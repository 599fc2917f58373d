"""Connects a method's `process_hidden_states` to the transformer, whose batch has B rows per branch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from saco.core.errors import SacoError
from saco.core.images import Grid
from saco.engine.hooks import Hooks, Step, apply_hidden_state_hook


def build_state_editors(
    hooks: Hooks, step: Step, branches: Sequence[str], grid: Grid, block_count: int
) -> dict[int, Callable[[Tensor], Tensor]]:
    """Return, for each of `hooks.hidden_state_blocks`, a function of that block's output: rows x tokens x width."""

    def edit_output(block: int, output: Tensor) -> Tensor:
        hidden_states = dict(zip(branches, output.unflatten(1, grid).chunk(len(branches)), strict=True))
        edited_states = apply_hidden_state_hook(hooks, step, block, hidden_states)
        return torch.cat(list(edited_states.values())).flatten(1, 2).to(output.dtype)

    for block in hooks.hidden_state_blocks:
        if not 1 <= block <= block_count:
            raise SacoError(f"hidden_state_blocks must be from 1 to {block_count} for this model, got {block}.")
    return {block: partial(edit_output, block) for block in hooks.hidden_state_blocks}
