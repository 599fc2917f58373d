"""The hidden states and scores that Rewind's decisions rely on."""

import numpy as np
import torch

from saco.books.gate import GateEvaluator, pool_features
from saco.engine.hooks import UNCONDITIONAL, HiddenStateKey, Hooks
from saco.engine.teacher_forcing import read_hidden_states


def test_the_unconditional_branch_depends_on_the_image_and_not_on_the_prompt(mini):
    original, key = mini.start(["a b c d e f"], [0]).finish(), HiddenStateKey(UNCONDITIONAL, 2)

    class ReplayHooks(Hooks):
        def edit(self, step, tokens):
            return original.tokens[step.scale - 1]

    def replay_to_scale_3(prompt):
        drawing = original.restart([prompt], [0], ReplayHooks())
        steps = [drawing.advance(hidden_state_keys=[key]) for _ in range(3)]
        return steps[-1].hidden_states[key]

    [(_, teacher_forced)] = read_hidden_states(mini.backbone, original.tokens, [3], [key])
    replayed = replay_to_scale_3("a tree")
    assert torch.equal(replayed, replay_to_scale_3("a car"))
    assert torch.cosine_similarity(replayed, teacher_forced[key], -1).min() > 0.9


def test_gates_score_the_same_together_and_separately(mini, books):
    gates = [books(concept).get_gates()[0] for concept in ("church", "rusty", "night", "church")]
    evaluator = GateEvaluator(gates, mini.device)
    token_maps = mini.start(["a church at night", "a rusty robot"], [0, 1]).finish().tokens
    [(_, hidden_states)] = read_hidden_states(mini.backbone, token_maps, [6], evaluator.hidden_state_keys)
    features = pool_features(hidden_states)
    separate_scores = np.hstack([GateEvaluator([gate], mini.device).compute_scores(6, features)[0] for gate in gates])
    assert np.allclose(evaluator.compute_scores(6, features)[0], separate_scores, atol=1e-4)
    assert (separate_scores > 0).tolist() == [[True, False, True, True], [False, True, False, False]]
