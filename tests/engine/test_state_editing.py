"""Methods that read and edit hidden states."""

import pytest
import torch
from support.tokens import have_equal_tokens

import saco
from saco import HiddenStateKey, SacoError


class StateHook(saco.Method):
    def __init__(self, function, blocks=(1,), branches=None):
        self.function, self.blocks, self.texts = function, blocks, branches or {}

    @property
    def hidden_state_blocks(self):
        return self.blocks

    @property
    def branches(self):
        return self.texts

    def process_hidden_states(self, step, block, hidden_states):
        return self.function(step, block, hidden_states)


def test_a_hook_that_changes_nothing_gives_vanilla_and_sees_each_branch(tiny):
    calls = []

    def record_shapes(step, block, states):
        calls.append((step.scale, block, {name: tuple(state.shape[:3]) for name, state in states.items()}))
        return states

    prompts = ["a robot", "a tall tree"]
    results = tiny.generate(prompts, method=StateHook(record_shapes, (1, 2), {"concept": "car"}))
    assert all(have_equal_tokens(*pair) for pair in zip(results, tiny.generate(prompts), strict=True))
    assert calls == [
        (scale, block, dict.fromkeys(["prompt", "unconditional", "concept"], (2, *grid)))
        for scale, grid in enumerate(tiny.grids, start=1)
        for block in (1, 2)
    ]


def test_the_hook_receives_the_states_that_a_vanilla_step_reports(tiny):
    seen = {}

    def copy_states(step, block, states):
        seen.update({name: state.clone() for name, state in states.items()})
        return states

    keys = [HiddenStateKey(branch, 1) for branch in ("prompt", "unconditional")]
    for method in (StateHook(copy_states), None):
        drawing = tiny.start(["a robot"], [0], method)
        drawing.advance()
        step = drawing.advance(hidden_state_keys=keys)
    assert not torch.allclose(seen["prompt"], seen["unconditional"])
    assert all(torch.equal(seen[key.branch], step.hidden_states[key]) for key in keys)


def test_an_edit_reaches_the_logits_of_its_own_branch_and_image(tiny):
    def shift_first_image(step, block, states):
        states["prompt"][0, ..., 0] += 5
        return states

    prompts, seeds = ["a robot", "a tree"], [0, 1]
    vanilla = tiny.start(prompts, seeds).advance().logits
    edited = tiny.start(prompts, seeds, StateHook(shift_first_image)).advance().logits
    assert not torch.allclose(edited["prompt"][0], vanilla["prompt"][0])
    assert torch.equal(edited["prompt"][1], vanilla["prompt"][1])
    assert torch.equal(edited["unconditional"], vanilla["unconditional"])


def test_combined_methods_edit_in_order_and_only_their_own_blocks(tiny):
    calls = []

    def create_hook(name, blocks):
        return StateHook(lambda step, block, states: calls.append((name, block)) or states, blocks)

    tiny.start(["a"], [0], create_hook("first", (2,)) + create_hook("second", (1, 2))).advance()
    assert calls == [("second", 1), ("first", 2), ("second", 2)]


@pytest.mark.parametrize(
    ("function", "blocks", "message"),
    [
        (lambda step, block, states: None, (1,), "process_hidden_states"),
        (lambda step, block, states: {"prompt": states["prompt"]}, (1,), "process_hidden_states"),
        (lambda step, block, states: {name: state[..., 1:] for name, state in states.items()}, (1,), "shape"),
        (lambda step, block, states: states, (99,), "from 1 to"),
        (lambda step, block, states: states, (), "is empty"),
        (lambda step, block, states: states, 2, "tuple of block numbers"),
    ],
)
def test_an_invalid_hook_is_an_error(tiny, function, blocks, message):
    with pytest.raises(SacoError, match=message):
        tiny.generate(["a"], method=StateHook(function, blocks))
