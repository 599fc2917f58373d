"""The base class of typed settings, and validation errors that name the key."""

import difflib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, create_model, model_validator

from saco.core.errors import SacoError

Settings = TypeVar("Settings")


def check_keys(values: Any, known_keys: list[str]) -> None:
    """If `values` is a mapping with an unknown key, raise a `ValueError` that suggests the closest known key."""
    if not isinstance(values, Mapping):
        return
    for key in values:
        if key not in known_keys:
            close_keys = difflib.get_close_matches(str(key).lower(), known_keys, n=1, cutoff=0.5)
            hint = f"Did you mean {close_keys[0]!r}?" if close_keys else f"Known: {known_keys}."
            raise ValueError(f"unknown key {key!r}. {hint}")


class ConfigModel(BaseModel):
    """A frozen pydantic model that rejects unknown keys, including those of its dataclass fields."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _check_unknown_keys(cls, values: Any) -> Any:
        if cls.model_config["extra"] == "forbid":
            check_keys(values, list(cls.model_fields))
        for name, field in cls.model_fields.items():
            if isinstance(values, Mapping) and is_dataclass(field.annotation):
                check_keys(values.get(name), [nested_field.name for nested_field in fields(field.annotation)])
        return values

    def get_cache_key_fields(self) -> dict[str, Any]:
        """Return the fields that a job's result depends on. For a `Path`, the result depends on its content."""
        return dict(self)


def format_validation_errors(error: ValidationError, skip: int = 0) -> list[str]:
    """Return one distinct "key: message" line per error. The first `skip` components of each key are omitted."""
    lines = []
    for details in error.errors():
        key = ".".join(str(component) for component in details["loc"][skip:] if component != "[key]")
        message = details["msg"].removeprefix("Value error, ")
        lines.append(f"{key}: {message}" if key else message)
    return list(dict.fromkeys(lines))


@lru_cache(maxsize=64)
def _create_wrapper_model(settings_class: type) -> type[ConfigModel]:
    return create_model(settings_class.__name__, __base__=ConfigModel, settings=(settings_class, ...))


def parse_dataclass(settings_class: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Construct the dataclass `settings_class` from `values`, which are validated against its field types."""
    wrapper_model = _create_wrapper_model(settings_class)  # type: ignore[arg-type]
    try:
        return vars(wrapper_model.model_validate({"settings": values}))["settings"]
    except ValidationError as error:
        raise SacoError("; ".join(format_validation_errors(error, skip=1)[:3])) from None
