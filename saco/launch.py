"""Locates the workflow's files, and builds the Snakemake command line for `saco run`."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import yaml

from saco.core.errors import SacoError

_PACKAGE = Path(__file__).parent
# A wheel carries the workflow inside the package; a checkout has it beside the package.
WORKFLOW = _PACKAGE / "workflow" if (_PACKAGE / "workflow").is_dir() else _PACKAGE.parent
SNAKEFILE = WORKFLOW / "Snakefile"
MERGED_OPTIONS = {
    "--configfile": "--configfile",
    "--configfiles": "--configfile",
    "--config": "--config",
    "-C": "--config",
    "--tasks": "--tasks",
    "--methods": "--methods",
    "--limit": "--limit",
}
SUBSET_OPTIONS = ("--tasks", "--methods", "--limit")
DRY_RUN_OPTIONS = {"--dry-run", "--dryrun", "-n"}


def resolve_bundled_path(argument: str) -> str:
    """Map configs/paper.yaml, profiles/slurm and the like to SaCo's files, unless the working directory has them."""
    is_bundled = argument.startswith(("configs/", "profiles/")) and (WORKFLOW / argument).exists()
    return str(WORKFLOW / argument) if is_bundled and not Path(argument).exists() else argument


def _expand_dotted_key(entry: str) -> str:
    """Rewrite thresholds.accuracy=0.3 as thresholds={accuracy: "0.3"}, because Snakemake accepts no dotted keys."""
    match = re.fullmatch(r"(\w+)\.([\w.+-]+)=(.*)", entry, re.DOTALL)
    if match is None:
        return entry
    top_key, nested_keys, value = match.groups()
    if not value.startswith(("[", "{", '"', "'")):
        value = json.dumps(value)
    for key in reversed(nested_keys.split(".")):
        value = f"{{{key}: {value}}}"
    return f"{top_key}={value}"


def group_arguments(arguments: Sequence[str]) -> list[list[str]]:
    """Split `arguments` into the leading targets, and each option with the values that follow it.

    Repetitions of an option of `MERGED_OPTIONS` become one group, since Snakemake would keep only the last.
    """
    groups: list[list[str]] = [[]]
    merged: dict[str, list[str]] = {}
    current = groups[0]
    for index, argument in enumerate(arguments):
        if argument == "--":
            return [*groups, list(arguments[index:])]
        option, has_value, value = argument.partition("=") if argument.startswith("--") else (argument, "", "")
        if option in MERGED_OPTIONS:
            name = MERGED_OPTIONS[option]
            if name not in merged:
                merged[name] = [name]
                groups.append(merged[name])
            current = merged[name]
            if has_value:
                current.append(value)
                current = groups[0]  # after --option=value, a word is a target
        elif argument.startswith("-"):
            current = [argument]
            groups.append(current)
        else:
            current.append(argument)
    return groups


def find_config_files(arguments: Sequence[str]) -> list[Path]:
    groups = (group for group in group_arguments(arguments) if group[:1] == ["--configfile"])
    return [Path(resolve_bundled_path(file)) for group in groups for file in group[1:]]


def _read_profile_config(groups: Sequence[Sequence[str]]) -> list[str]:
    """Return the list `config` of each `--profile` directory. Snakemake drops it if `--config` is given too."""
    directories = [
        Path(resolve_bundled_path(group[1])) for group in groups if group[0] == "--profile" and len(group) > 1
    ]
    files = (directory / "config.yaml" for directory in directories)
    profiles = (yaml.safe_load(file.read_bytes()) or {} for file in files if file.is_file())
    return [entry for profile in profiles if isinstance(profile.get("config"), list) for entry in profile["config"]]


def _translate_subset_options(groups: Sequence[Sequence[str]]) -> list[str]:
    """Return the `--config` entries that --tasks, --methods and --limit stand for."""
    entries = []
    for option, *values in (group for group in groups if group[0] in SUBSET_OPTIONS):
        if option == "--limit" and not (len(values) == 1 and values[0].isdecimal() and int(values[0]) > 0):
            raise SacoError(f"--limit needs one positive integer, got {' '.join(values)!r}. Targets go before options.")
        if not values:
            raise SacoError(f"{option} needs at least one name.")
        entries.append(f"subset.{option[2:]}={values[0] if option == '--limit' else json.dumps(values)}")
    return entries


def build_command(arguments: Sequence[str]) -> list[str]:
    """Return the command line that runs the workflow with the `arguments` of `saco run`."""
    groups = [group for group in group_arguments(arguments) if group]
    options = {group[0] for group in groups}
    subset_entries = _translate_subset_options(groups)
    added_groups = []
    if subset_entries and "--config" not in options:
        added_groups.append(["--config"])
    if options & DRY_RUN_OPTIONS and not options & {"--verbose", "--quiet", "-q"}:
        added_groups.append(["--quiet", "rules"])
    insertion_index = len(groups) - 1 if "--" in options else len(groups)
    translated: list[str] = []
    for group in (*groups[:insertion_index], *added_groups, *groups[insertion_index:]):
        if group[0] == "--config":
            entries = map(_expand_dotted_key, [*group[1:], *subset_entries])
            translated += ["--config", *_read_profile_config(groups), *entries]
        elif group[0] not in SUBSET_OPTIONS:
            translated += map(resolve_bundled_path, group)
    return [sys.executable, "-m", "snakemake", "--snakefile", str(SNAKEFILE), *translated]
