"""Converts a job's parameters to its cache key: the plain data that determines its result."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from saco.core.config_model import ConfigModel


def build_cache_key(value: Any, describe_file: Callable[[Path], str]) -> Any:
    """Return `value` as JSON types, with each path replaced by `describe_file(path)`.

    A `ConfigModel` contributes only the fields that `get_cache_key_fields` returns.
    """
    if isinstance(value, Path):
        return describe_file(value)
    if isinstance(value, ConfigModel):
        return {key: build_cache_key(item, describe_file) for key, item in value.get_cache_key_fields().items()}
    if isinstance(value, Mapping):
        # Pairs preserve the order of a config's tasks and methods, which is the order of a table's rows.
        return [[str(key), build_cache_key(item, describe_file)] for key, item in value.items()]
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [build_cache_key(item, describe_file) for item in value]
    return to_jsonable_python(value)


def find_paths(value: Any) -> list[Path]:
    """Return the distinct paths in the cache key of `value`, in order of first occurrence."""
    paths: dict[Path, str] = {}
    build_cache_key(value, lambda path: paths.setdefault(path, ""))
    return list(paths)
