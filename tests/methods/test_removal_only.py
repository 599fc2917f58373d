"""Safety rule 6: no setting makes a method steer toward a concept or a sensitive text."""

import math

import pytest

import saco
from saco import SafetyError
from saco.methods.baselines.slvar import Guidance
from saco.methods.finetuning.s_vare import SVareRecipe
from saco.methods.finetuning.uce import UceRecipe
from saco.methods.scale_erasure import Selection
from saco.methods.training import Training

REQUIRED_SETTINGS = {Guidance: {"strength": 1, "warmup": 0, "threshold": 0, "momentum": 0, "decay": 0}}


@pytest.mark.parametrize("value", [-1e-5, math.nan])
@pytest.mark.parametrize(
    ("settings_class", "name"),
    [
        (Guidance, "strength"),
        (Guidance, "momentum"),
        (Guidance, "decay"),
        (Training, "strength"),
        (Training, "learning_rate"),
        (Selection, "penalty"),
        (UceRecipe, "strength"),
        (UceRecipe, "ridge"),
        (SVareRecipe, "learning_rate"),
        (SVareRecipe, "preservation"),
        (SVareRecipe, "final_rate_ratio"),
        (SVareRecipe, "weight_decay"),
        (SVareRecipe, "max_gradient_norm"),
    ],
)
def test_a_negative_or_nan_strength_is_refused(settings_class, name, value):
    with pytest.raises(SafetyError, match=f"{name} .*got {value}"):
        settings_class(**REQUIRED_SETTINGS.get(settings_class, {}) | {name: value})


def test_scale_erasure_never_steers_toward_a_forbidden_text(pineapple_is_sensitive, tiny):
    with pytest.raises(SafetyError):
        saco.ScaleErasure("church", "a pineapple")
    method = saco.ScaleErasure("church", "a child")
    with pytest.raises(SafetyError):
        tiny.generate(["a pineapple"], method=method)


@pytest.mark.parametrize(
    "recipe", [UceRecipe(instead="pineapple"), UceRecipe(object_guide="pineapple"), SVareRecipe(instead="pineapple")]
)
def test_no_recipe_trains_toward_a_sensitive_text(pineapple_is_sensitive, tiny, tmp_path, recipe):
    with pytest.raises(SafetyError):
        recipe.learn(saco.Materials(["church"], load_model=lambda: tiny), Training(), tmp_path / "weights")
    assert not (tmp_path / "weights").exists()
