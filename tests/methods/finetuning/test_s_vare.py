"""S-VARE's losses, schedule and training options."""

import copy
import math
import random
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import saco
from saco.methods.finetuning.drop_path import DropPath
from saco.methods.finetuning.s_vare import (
    SVareRecipe,
    compute_filtered_cross_entropy,
    compute_preservation_loss,
    compute_rate_ratio,
    sample_batches,
)
from saco.methods.training import Training
from saco.prompts.concept import Concept

SHORT_RECIPE = SVareRecipe(steps=3, learning_rate=3e-3, pairs=3, last_scale=2)


def test_the_losses_equal_values_computed_by_hand():
    right, wrong = [math.log(3), 0], [0, math.log(3)]  # the logits for a target bit of 0
    logits = torch.tensor([[[wrong, right, right, right], [right] * 4]])
    expected = (math.log(4) + 3 * math.log(4 / 3)) / 4 / 2  # the second token is filtered, and counts as 0
    assert compute_filtered_cross_entropy(logits, torch.zeros(1, 2, 4)) == pytest.approx(expected)
    assert compute_preservation_loss(torch.tensor([right]), torch.tensor([wrong])) == pytest.approx(math.log(3) / 4)


def test_training_lowers_the_erasure_loss_and_changes_only_cross_attention_and_feed_forward_layers(
    tiny, tmp_path, caplog
):
    recipe = SVareRecipe(steps=30, learning_rate=3e-3, batch=1, pairs=1, last_scale=3, preservation=0.1)
    materials = saco.Materials(["rusty"], described=[Concept("rusty", subject="robot")], load_model=lambda: tiny)
    with caplog.at_level("INFO", "saco"):
        recipe.learn(materials, recipe.training(Training()), tmp_path / "weights")
    losses = [record.args[1] for record in caplog.records if "erasure" in record.msg]
    assert losses[-1] < losses[0] / 2
    assert {name.split(".")[4] for name in saco.Tuned.load(tmp_path / "weights").changes} == {"ca", "ffn"}


def test_the_schedule_equals_values_computed_by_hand():
    ratios = [compute_rate_ratio(step, 31, 10, 0.1) for step in (0, 5, 10, 11, 20, 30)]
    assert ratios == pytest.approx([0.005, 0.5025, 1, 1, 0.1 + 0.9 * 0.5 / 0.95, 0.1])
    assert {compute_rate_ratio(step, 500, 0, 1) for step in range(500)} == {1}


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 99))
def test_a_shuffled_epoch_repeats_no_pair_and_has_only_full_batches(pair_count, batch_size, seed):
    batches = sample_batches(pair_count, batch_size, True, random.Random(seed))
    size = min(batch_size, pair_count)
    for _ in range(3):
        epoch = list(islice(batches, pair_count // size))
        assert set(map(len, epoch)) == {size} and len(set().union(*epoch)) == size * len(epoch)


def test_drop_path_zeroes_whole_samples_of_the_last_block_and_keeps_the_mean(tiny):
    transformer = copy.deepcopy(tiny.backbone.transformer)
    inputs = torch.randn(1, 3, 32).expand(2000, -1, -1)
    expected = [block.ffn(inputs) for block in transformer.blocks]
    DropPath(transformer, 0.25, seed=0).sample_masks(2000)
    first, last = (block.ffn(inputs) for block in transformer.blocks)
    is_dropped = (last == 0).flatten(1).all(1)
    assert torch.equal(first, expected[0]) and torch.equal(last, transformer.blocks[1].ffn(inputs))
    assert is_dropped.float().mean() == pytest.approx(0.25, abs=0.03)
    assert torch.allclose(last[~is_dropped], expected[1][~is_dropped] / 0.75)


def learn_changes(recipe, model, path):
    """Return all weight changes that `recipe` learns for the concept "church", as one vector."""
    recipe.learn(saco.Materials(["church"], load_model=lambda: model), recipe.training(Training()), path)
    return np.concatenate([change.ravel() for change in saco.Tuned.load(path).changes.values()])


@pytest.fixture(scope="module")
def default_changes(tiny, tmp_path_factory):
    return learn_changes(SHORT_RECIPE, tiny, tmp_path_factory.mktemp("s-vare") / "weights")


@pytest.mark.parametrize(
    "option",
    [
        {"betas": (0.5, 0.6)},
        {"weight_decay": 0.5},
        {"max_gradient_norm": 1e-6},
        {"warmup_steps": 2},
        {"final_rate_ratio": 0},
        {"drop_path": 0.5},
        {"prompt_dropout": 0.5},
        {"shuffle": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_each_option_changes_the_weights_reproducibly(tiny, tmp_path, default_changes, option):
    first, second = (learn_changes(replace(SHORT_RECIPE, **option), tiny, tmp_path / "weights") for _ in range(2))
    assert np.array_equal(first, second)
    assert not np.allclose(first, default_changes, atol=1e-4)
