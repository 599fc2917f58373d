"""Reads config files and `--config` values, and merges them over the default study."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from saco.core.errors import SacoError
from saco.launch import WORKFLOW

CONFIG_DIRECTORY = "$CONFIG_DIRECTORY"
FREE_FORM_KEYS = ("options", "extra_body")  # no schema specifies the types of their values
EXPONENT_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d{1,3}$")  # a number in YAML 1.2; PyYAML reads 1.1
_NO_BREAK_SPACE = "[\u00a0\u2007\u202f]"
MISPLACED_SPACE = rf"(^[ -]*|[:,] *){_NO_BREAK_SPACE}|{_NO_BREAK_SPACE}(:|$)"
SYNTAX_PITFALLS = {
    r"^\s*(```|~~~)": "a Markdown code fence is not YAML. Delete that line.",
    r"\t": "YAML does not allow a tab here. Use spaces.",
    MISPLACED_SPACE: "a no-break space does not separate or indent in YAML. Replace it with a space.",
}
ENCODING_HINT = "is not valid in a UTF-8 text file. If the file is UTF-16 or another encoding, save it as UTF-8."


def merge_configs(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Mappings are merged recursively, and any other value is replaced."""
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(base.get(key), Mapping) and isinstance(value, Mapping):
            merged[key] = merge_configs(base[key], value)
        else:
            merged[key] = value
    return merged


def merge_with_defaults(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `layers` in order over the workflow's config.yaml, unless they set `use_defaults` to false."""
    overrides = reduce(merge_configs, layers, dict[str, Any]())
    if overrides.get("use_defaults") is False:
        return overrides
    return reduce(merge_configs, layers, read_config_file(WORKFLOW / "config.yaml"))


def map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    """Return a copy of the nested mappings and lists `value`, with `convert` applied to each string value."""
    if isinstance(value, Mapping):
        return {key: map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def expand_config_directory(config: Any, files: Sequence[Path]) -> Any:
    """Replace a leading `CONFIG_DIRECTORY` in each value with the directory of the last of `files` that uses it."""
    directories = [file.parent for file in files if CONFIG_DIRECTORY in file.read_text(encoding="utf-8")]

    def expand_path(text: str) -> str:
        if not (directories and text.startswith(CONFIG_DIRECTORY)):
            return text
        return os.path.relpath(f"{directories[-1]}{text.removeprefix(CONFIG_DIRECTORY)}")

    return map_strings(config, expand_path)


def _parse_exponent_number(text: str) -> int | float:
    number = Decimal(text)
    return int(number) if abs(number) < 2**64 and number == number.to_integral_value() else float(number)


class _StrictLoader(yaml.SafeLoader):
    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        """Reject a no-break space that YAML would silently include in a key or value."""
        node = super().compose_scalar_node(anchor)
        if node.style is None and re.search(MISPLACED_SPACE, node.value):
            raise yaml.MarkedYAMLError(problem=SYNTAX_PITFALLS[MISPLACED_SPACE], problem_mark=node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Reject a duplicate key, of which YAML would silently keep the last value."""
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if str(key.value) in seen_keys:
                raise SacoError(f"line {key.start_mark.line + 1}: duplicate key {key.value!r}. Merge the two entries.")
            seen_keys.add(str(key.value))
        return node


_StrictLoader.add_implicit_resolver("!exponent", EXPONENT_NUMBER, list("-+.0123456789"))
_StrictLoader.add_constructor("!exponent", lambda _, node: _parse_exponent_number(node.value))


def _describe_syntax_error(text: str, error: yaml.MarkedYAMLError) -> str:
    """Prefer a known pitfall to the parser's message. The parser may notice one only on the following line."""
    line_number = error.problem_mark.line + 1 if error.problem_mark else 1
    lines_up_to_error = list(enumerate(text.split("\n"), start=1))[:line_number]
    for candidate_number, line in reversed(lines_up_to_error[-2:]):
        for pattern, cause in SYNTAX_PITFALLS.items():
            if re.search(pattern, line.partition("#")[0]):
                return f"line {candidate_number}: {cause}"
    context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
    return f"line {line_number}: {error.problem}{context}."


def read_config_file(path: Path) -> dict[str, Any]:
    """Parse one YAML config file. Raise `SacoError` with the line number and cause if it is invalid."""
    try:
        text = path.read_text(encoding="utf-8")
        layer = yaml.load(text, _StrictLoader) or {}
    except OSError as error:
        raise SacoError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise SacoError(f"{path}, line {line_number}: byte {error.object[error.start]:#04x} {ENCODING_HINT}") from None
    except yaml.reader.ReaderError as error:
        line_number = text.count("\n", 0, error.position) + 1
        raise SacoError(f"{path}, line {line_number}: character {error.character:#04x} {ENCODING_HINT}") from None
    except yaml.MarkedYAMLError as error:
        raise SacoError(f"{path}, {_describe_syntax_error(text, error)}") from None
    except ValueError as error:  # a duplicate key, or a date that does not exist
        raise SacoError(f"{path}, {error}") from None
    if not isinstance(layer, dict):
        raise SacoError(f"{path} must contain a mapping of keys to values, got {type(layer).__name__}.")
    return layer


def restore_numbers(config: Any, layer: Any) -> Any:
    """Return Snakemake's `config` with numbers such as 9E+00, which it reads as strings, as `layer` has them."""
    if isinstance(config, Mapping) and isinstance(layer, Mapping):
        return {key: restore_numbers(value, layer.get(key)) for key, value in config.items()}
    if isinstance(config, list) and isinstance(layer, list) and len(config) == len(layer):
        return list(map(restore_numbers, config, layer))
    is_exponent_number = isinstance(config, str) and EXPONENT_NUMBER.match(config)
    return layer if is_exponent_number and _parse_exponent_number(config) == layer else config


def resolve_workflow_config(config: Any, files: Sequence[Path], cli_config: Any) -> dict[str, Any]:
    """Return Snakemake's `config`, which it merged from `files` and `cli_config`, over the default study."""
    # Snakemake has read the files too, but it accepts duplicate keys and parses 1e3 as a string.
    config = reduce(restore_numbers, map(read_config_file, files), config)
    return merge_with_defaults(expand_config_directory(restore_cli_types(config, cli_config), files))


def restore_cli_types(config: Any, cli_config: Any, is_free_form: bool = False) -> Any:
    """Return `config` with the nulls and numbers restored that Snakemake reads as strings inside `--config` braces.

    Only values that are also in `cli_config`, the `--config` argument, are converted. Plain numbers and booleans are
    converted only under `FREE_FORM_KEYS`, since the schema converts them everywhere else.
    """
    if isinstance(config, Mapping) and isinstance(cli_config, Mapping):
        return {
            key: restore_cli_types(value, cli_config.get(key), is_free_form or key in FREE_FORM_KEYS)
            for key, value in config.items()
        }
    if isinstance(config, list) and config == cli_config:
        return [restore_cli_types(item, item, is_free_form) for item in config]
    if not isinstance(config, str) or config != cli_config:
        return config
    if config in ("null", "~"):
        return None
    if EXPONENT_NUMBER.match(config):
        return _parse_exponent_number(config)
    try:
        value = yaml.safe_load(config) if is_free_form else config
    except yaml.YAMLError:
        return config
    return value if isinstance(value, int | float) else config
