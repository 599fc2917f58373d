"""Sweeps, which vary one setting of a method at a time. The ablations are a predefined sweep over SaCo."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from saco.core.config_model import format_validation_errors
from saco.core.digests import hash_text
from saco.core.errors import SacoError
from saco.study.config.sections import MethodConfig
from saco.study.config.study import Config

ABLATED_SETTINGS = ("share", "radius", "scales", "cross_scale")  # in the order of the summary's rows


@dataclass(frozen=True)
class Variant:
    """A method with one setting changed.

    - `name`: its key in the plan, and the directory of its shards. It has a dot, which no name in a config has.
    - `label`: its `method` in the summaries.
    - `method`: the config's method that it varies, or None if it varies the paper's SaCo.
    - `setting`, `value`: the change.
    - `config`: the method after the change.
    - `book_share`: the `collection.share` of its own book, or None if it uses the task's books.
    - `tasks`: those of its sweep's tasks that it runs on, or None for all.
    - `merges_books`: whether it uses the books of all its `tasks` together.
    """

    name: str
    label: str
    method: str | None
    setting: str
    value: Any
    config: MethodConfig
    book_share: float | None = None
    tasks: list[str] | None = None
    merges_books: bool = False


@dataclass(frozen=True)
class Sweep:
    """Variants that are summarized together. Each runs on those of `tasks` that its method is enabled for."""

    variants: list[Variant]
    tasks: list[str]


def _replace_setting(method: MethodConfig, setting: str, value: Any, config_key: str) -> MethodConfig:
    if setting.partition(".")[0] in (*MethodConfig.model_fields, "of"):
        raise SacoError(f"{config_key}: {setting!r} is not a setting of the method's type, so it cannot be varied.")
    try:
        return method.replace_setting(setting, value)
    except ValidationError as error:
        raise SacoError(f"{config_key}: {format_validation_errors(error)[0]}") from None


def plan_config_sweep(config: Config) -> Sweep:
    """Return the sweep that the config's `sweep` defines."""
    variants = []
    for method, values_by_setting in config.sweep.items():
        if not values_by_setting or method not in config.methods:
            continue
        for setting, values in values_by_setting.items():
            for value in values or ():
                name = f"{method}.{hash_text(json.dumps([setting, value]))[:8]}"
                varied_config = _replace_setting(config.methods[method], setting, value, f"sweep.{method}.{setting}")
                variants.append(Variant(name, name, method, setting, value, varied_config))
    return Sweep(variants, config.get_selected_tasks())


def plan_ablation_sweep(config: Config) -> Sweep:
    """Return the sweep that the config's `ablations` defines, with labels such as radius-2."""
    saco_config = MethodConfig(type="saco")
    variants = []
    for setting in ABLATED_SETTINGS:
        for value in getattr(config.ablations, setting):
            label = f"scales-{value[0]}to{value[1]}" if setting == "scales" else f"{setting}-{str(value).lower()}"
            if setting == "share":  # a setting of the book's collection, so the method itself is unchanged
                varied_config, book_share = saco_config, value
            else:
                varied_config, book_share = _replace_setting(saco_config, setting, value, f"ablations.{setting}"), None
            variants.append(Variant(f"ablation.{label}", label, None, setting, value, varied_config, book_share))
    return Sweep(variants, [task for task in config.ablations.tasks if task in config.get_selected_tasks()])
