"""configs/field.yaml reproduces the settings and prompts of the methods' authors."""

import yaml
from support.workflow import ROOT

from saco.core.config_model import parse_dataclass
from saco.methods.finetuning.s_vare import SVareRecipe
from saco.methods.finetuning.uce import UceRecipe
from saco.study.datasets.templated import TRANSLATED_OPENINGS, TRANSLATED_SETTINGS

CONFIG = yaml.safe_load((ROOT / "configs/field.yaml").read_text(encoding="utf-8"))


def parse_recipe(recipe_class):
    settings = {key: value for key, value in CONFIG["methods"][recipe_class.name].items() if key != "type"}
    return parse_dataclass(recipe_class, settings)


def test_s_vare_and_uce_have_their_authors_settings():
    s_vare, uce = parse_recipe(SVareRecipe), parse_recipe(UceRecipe)
    assert (s_vare.learning_rate, s_vare.weight_decay, s_vare.max_gradient_norm) == (6e-3 / 256, 0.005, 5)
    assert (s_vare.drop_path, s_vare.shuffle) == (0.1, True)
    assert (uce.object_guide, uce.style_guide) == ("", "art")


def test_translated_prompts_have_no_unknown_token(tiny):
    names = [name for task in CONFIG["tasks"].values() for name in task.get("translations", {}).values()]
    openings = [opening for openings in TRANSLATED_OPENINGS.values() for opening in openings]
    settings = [setting for translations in TRANSLATED_SETTINGS.values() for setting in translations.values()]
    assert len(names) == 15
    assert not any(map(tiny.backbone.text.find_unknown_characters, names + openings + settings))
