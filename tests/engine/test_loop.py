"""Sampling a batch scale by scale: edits, subsets, branches and hidden states."""

import numpy as np
import pytest
import torch
from support.tokens import have_equal_tokens, make_tokens

import saco
from saco import HiddenStateKey, SacoError, SafetyError
from saco.engine.hooks import PROMPT, UNCONDITIONAL, Hooks
from saco.engine.loop import SteeringBranches
from saco.engine.teacher_forcing import read_first_token_states, read_hidden_states


def test_an_unedited_image_equals_the_vanilla_image(tiny):
    [vanilla] = tiny.generate(["a robot"])
    [same] = tiny.generate(["a robot"], method=saco.SaCo(saco.Book.from_tokens({3: make_tokens([], 16)})))
    assert have_equal_tokens(vanilla, same) and not same.edited


def test_an_edit_is_reported_and_conditions_later_scales(tiny):
    [vanilla] = tiny.generate(["a robot"])
    token = vanilla.tokens[2][1, 2]
    [edited] = tiny.generate(
        ["a robot"], method=saco.SaCo(saco.Book.from_tokens({3: token[None]}, {3: ~token[None]}), radius=0)
    )
    assert np.array_equal(edited.replaced[2], (vanilla.tokens[2] == token).all(-1))
    assert np.array_equal(edited.tokens[2][1, 2], ~token) and not np.array_equal(edited.tokens[3], vanilla.tokens[3])


def test_a_selected_subset_continues_like_the_full_batch(tiny):
    prompts, method = ["a", "a tall tree", "a car"], saco.SLVAR("car")
    drawing = tiny.start(prompts, [1, 2, 3], method)
    drawing.advance()
    drawing.advance()
    expected = tiny.generate(prompts, [1, 2, 3], method)
    first, second = drawing.select([2, 0]).finish().generations()
    assert have_equal_tokens(first, expected[2]) and have_equal_tokens(second, expected[0])
    with pytest.raises(SacoError, match=r"Cannot sample scale 3.*select\(\)"):
        drawing.advance()


def test_a_drawing_cannot_advance_past_its_last_scale(tiny):
    drawing = tiny.start(["a"], [0], last_scale=2).finish()
    with pytest.raises(SacoError, match=r"Cannot sample scale 3.*last_scale=2"):
        drawing.advance()


@pytest.mark.parametrize("other_method", [saco.Method(), saco.NegativePrompt("a car")])
def test_mix_receives_the_hidden_states_of_every_block(tiny, other_method):
    steps = []

    class StateReader(saco.Method):
        reads_states = True

        def mix(self, step, logits):
            steps.append(step)
            return logits

    tiny.generate(["a tree", "a kite"], method=StateReader() + other_method)
    keys_by_signed_block = {1: (UNCONDITIONAL, 1), 2: (UNCONDITIONAL, 2), -1: (PROMPT, 1), -2: (PROMPT, 2)}
    for step, grid in zip(steps, tiny.grids, strict=True):
        assert step.states.keys() == keys_by_signed_block.keys() and len(step.hidden_states) == 4
        for signed_block, key in keys_by_signed_block.items():
            assert step.states[signed_block] is step.hidden_states[HiddenStateKey(*key)]
            assert step.states[signed_block].shape == (2, *grid, 32)
    assert not torch.allclose(steps[-1].states[2], steps[-1].states[-2])


def test_sampling_and_teacher_forcing_give_the_same_prompt_states(tiny):
    prompts, key = ["a tree", "a kite"], HiddenStateKey(PROMPT, 2)
    drawing = tiny.start(prompts, [0, 1])
    first_step, second_step = drawing.advance(blocks=[-2]), drawing.advance(hidden_state_keys=[key])
    [(_, hidden_states)] = read_hidden_states(tiny.backbone, drawing.tokens, [2], [key], prompts)
    assert torch.allclose(second_step.hidden_states[key], hidden_states[key], atol=1e-4)
    assert torch.allclose(first_step.states[-2][:, 0, 0], read_first_token_states(tiny.backbone, prompts), atol=1e-4)


@pytest.mark.parametrize("key", [HiddenStateKey(PROMPT, 0), HiddenStateKey(PROMPT, 3), HiddenStateKey("safe", 1)])
def test_an_unreadable_hidden_state_key_is_named(tiny, key):
    with pytest.raises(SacoError, match=rf"branch='{key.branch}', block={key.block}.*from 1 to 2"):
        tiny.start(["a"], [0]).advance(hidden_state_keys=[key])


def test_branches_that_end_after_the_last_scale_do_not_displace_the_prompt_branch(tiny):
    def sample_first_step(last_scale):
        class ExtraBranch(saco.Method):
            branches = {"concept": "a car"}
            branches_end = last_scale
            reads_queries = (1,)

        return tiny.start(["a tall tree"], [0], ExtraBranch()).advance("probabilities", [-2, 2])

    expected, actual = sample_first_step(tiny.scale_count), sample_first_step(tiny.scale_count + 2)
    assert torch.equal(actual.attention, expected.attention) and torch.equal(actual.queries[1], expected.queries[1])
    assert torch.equal(actual.states[-2], expected.states[-2]) and torch.equal(actual.states[2], expected.states[2])


def test_steering_branches_have_one_text_per_image_and_end_at_their_last_scale(tiny):
    prompts = ["a tree", "a kite"]
    branches = SteeringBranches({"target": prompts[::-1]}, last_scale=2)
    drawing = tiny.start(prompts, [0, 1]).restart(prompts, [0, 1], Hooks(), stand_ins=branches)
    steps = [drawing.advance() for _ in range(3)]
    assert ["target" in step.logits for step in steps] == [True, True, False]
    assert torch.allclose(steps[0].logits["target"], steps[0].logits[PROMPT].flip(0), atol=1e-4)


def test_steering_branches_are_screened(tiny, pineapple_is_sensitive):
    with pytest.raises(SafetyError, match="steers toward"):
        tiny.start(["a"], [0]).restart(["a"], [0], Hooks(), SteeringBranches({"target": ["a pineapple"]}, 2))
