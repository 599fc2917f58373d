"""A sweep trains new weights only for the options that training can read."""

import pytest
from support.plugin_sources import TRAINED_PLUGIN
from support.workflow import load_study_config

from saco.study.planning.plan import Plan

SWEEP = {"mine": {"options.rate": [0.1, 0.2], "options.steps": [2]}}
RATE_VARIANTS = ["options.rate", "options.rate"]
STEPS_VARIANTS = ["options.steps"]


@pytest.mark.parametrize(
    ("expression", "trained_options"),
    [
        ("0", []),
        ("self.steps", STEPS_VARIANTS),
        ("self.doubled_steps", STEPS_VARIANTS),
        ("self.get_rate()", RATE_VARIANTS),
        ("(lambda: self.rate)()", RATE_VARIANTS),
        # If the recipe itself is passed on, training may read any option.
        ("read_rate(self)", RATE_VARIANTS + STEPS_VARIANTS),
        ("self.get_settings()", RATE_VARIANTS + STEPS_VARIANTS),
        ("self.__dict__", RATE_VARIANTS + STEPS_VARIANTS),
        ("super().get_settings()", RATE_VARIANTS + STEPS_VARIANTS),
    ],
)
def test_a_sweep_trains_again_only_for_options_that_training_can_read(tmp_path, expression, trained_options):
    (tmp_path / "mine.py").write_text(TRAINED_PLUGIN.format(expression=expression))
    methods = {"mine": {"type": "plugin", "file": str(tmp_path / "mine.py")}}
    plan = Plan(load_study_config(methods=methods, sweep=SWEEP))
    trained = [name for task, name in plan.get_trained_methods() if task == "rust" and name in plan.variants]
    assert [plan.variants[name].setting for name in trained] == trained_options
    weight_names = {plan.build_method_spec("rust", name).parts[0].weights.stem for name in plan.variants}
    assert weight_names - {"mine"} == set(trained)


def test_a_sweep_over_a_built_in_methods_training_option_trains_for_each_value():
    plan = Plan(load_study_config(sweep={"evar-a": {"learning_rate": [1e-3, 1e-4]}}))
    assert len({plan.build_method_spec("rust", name).parts[0].weights for name in ("evar-a", *plan.variants)}) == 3
