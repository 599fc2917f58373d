"""The hooks of `Recipe`."""

import pytest
from support.judge import detect_with_ground_truth
from support.tokens import have_equal_tokens

import saco
from saco.methods.base import RECIPES
from saco.methods.baselines.checker import CheckerRecipe
from saco.methods.baselines.word_filter import WordFilterRecipe
from saco.methods.training import Training


def test_learn_delegates_to_a_users_train(tmp_path):
    calls, model, training = [], object(), Training(steps=7)

    class UserRecipe(saco.Recipe):
        def train(self, *arguments):
            calls.append(arguments)

    materials = saco.Materials(["church", "car"], sensitive=True, load_model=lambda: model)
    UserRecipe().learn(materials, training, tmp_path / "weights")
    assert calls == [(model, "church, car", training, True, tmp_path / "weights")]


def test_built_in_recipes_override_learn_and_not_train():
    assert {name for name in RECIPES if RECIPES[name].learn is not saco.Recipe.learn} == {"evar", "s-vare", "uce"}
    assert all(RECIPES[name].train is saco.Recipe.train for name in RECIPES)


@pytest.mark.parametrize("recipe", [WordFilterRecipe(), CheckerRecipe(retries=1)])
def test_from_vanilla_equals_generate_and_samples_only_the_changed_image(mini, recipe):
    prompts, batch_sizes = ["a tree", "a church and a car", "a car"], set()
    method = recipe.build(saco.Materials(["church"], labelled_by=[detect_with_ground_truth], load_model=lambda: mini))
    vanilla = mini.generate(prompts, decode=False)
    expected = mini.generate(prompts, method=method, decode=False)
    with mini.backbone.transformer.register_forward_hook(lambda _, __, logits: batch_sizes.add(len(logits))):
        results = recipe.from_vanilla(method, mini, vanilla)
    assert all(have_equal_tokens(*pair) for pair in zip(results, expected, strict=True))
    assert batch_sizes == {2}  # the two branches of one image
    assert results[1].withheld or not have_equal_tokens(results[1], vanilla[1])
