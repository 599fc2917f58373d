"""UCE's closed-form edit."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.judge import detect_with_ground_truth

import saco
from saco.methods.finetuning.pairs import build_training_pairs
from saco.methods.finetuning.uce import UceRecipe, solve_edit_matrix
from saco.methods.training import Training
from saco.prompts.concept import Concept


@given(st.integers(0, 99), st.floats(0.1, 100), st.floats(0.1, 10), st.integers(0, 9))
def test_the_edit_minimizes_the_objective(seed, strength, ridge, preserved_count):
    torch.manual_seed(seed)
    weight, (erased, guides), preserved = torch.randn(4, 6), torch.randn(2, 3, 6), torch.randn(preserved_count, 6)
    edited = (weight + weight @ solve_edit_matrix(erased, guides, preserved, strength, ridge)).requires_grad_()
    erasure_term = strength * (erased @ edited.T - guides @ weight.T).square().sum()
    ridge_term = ridge * (edited - weight).square().sum()
    preservation_term = (preserved @ (edited - weight).T).square().sum()
    (erasure_term + ridge_term + preservation_term).backward()
    assert edited.grad.abs().max() < 1e-3 * max(strength, 1)


def test_two_objects_are_removed_and_a_third_is_preserved(mini, tmp_path):
    materials = saco.Materials(["church", "car"], weights=tmp_path / "weights", load_model=lambda: mini)
    recipe = UceRecipe(strength=100, pairs=12, preserved=64)
    recipe.learn(materials, recipe.training(Training()), materials.weights)
    prompts = [f"an image of a {name}" for name in ("church", "car", "tree")]
    images = [np.asarray(result.image) for result in mini.generate(prompts, method=recipe.build(materials))]
    assert not any(detect_with_ground_truth(image, name) for image in images for name in ("church", "car"))
    assert detect_with_ground_truth(images[2], "tree")


def project_to_keys_and_values(transformer, features):
    return transformer.blocks[0].ca.mat_kv(transformer.text_proj_for_ca(transformer.text_norm(features)))


@pytest.mark.parametrize(("concept", "guide"), [(Concept("church"), ""), (Concept("sepia", style=True), "art")])
def test_a_concept_is_mapped_to_the_keys_and_values_of_its_guide(tiny, tmp_path, concept, guide):
    recipe = UceRecipe(strength=1e4, pairs=1, object_guide="", style_guide="art")
    materials = saco.Materials([concept.name], described=[concept], load_model=lambda: tiny)
    recipe.learn(materials, recipe.training(Training()), tmp_path / "weights")
    encoder, original = tiny.backbone.text, tiny.backbone.transformer
    edited = saco.Tuned.load(tmp_path / "weights").build_transformer(tiny.backbone)

    [pair] = build_training_pairs(materials, 1, "landscape")
    features = encoder.encode([pair.prompt])[0][encoder.find_phrase_tokens(pair.prompt, concept.name)]
    expected = project_to_keys_and_values(original, encoder.encode([guide])[0][:1])
    error_before = (project_to_keys_and_values(original, features) - expected).norm()
    error_after = (project_to_keys_and_values(edited, features) - expected).norm()
    assert error_after < 0.02 * error_before
