"""Writes what reruns a study elsewhere: its resolved config, copies of its inputs, and a record of its environment."""

import json
import os
import platform
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from saco.core.digests import MISSING_DIGEST
from saco.core.files import write_atomically, write_text
from saco.engine.model_files import find_model_directory
from saco.study.config.layers import CONFIG_DIRECTORY
from saco.study.config.study import Config
from saco.study.execution.records import JobRecord
from saco.study.planning.paths import INPUTS_DIRECTORY
from saco.study.planning.plan import Plan

CONFIG_FILE_NAME = "config.yaml"
ENVIRONMENT_FILE_NAME = "environment.json"
HEADER = "# The resolved config of this run, rewritten by each run. To rerun: saco run --configfile THIS_FILE\n"
PLUGIN_KEYS = ("file", "detector", "judge")
PATH_KEYS = (
    "path",
    "pictures",
    "directory",
    "prompt_file",
    "weights",
    "inception_weights",
    "pretrained",
    "text_encoder",
)


def is_generated_config(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(HEADER.encode())


def dump_config(config: Config) -> dict[str, Any]:
    """Return `config` as a layer that needs no other. Lists omit the names of removed tasks and methods."""
    layer = config.model_dump(mode="json", exclude={"task_defaults"})
    layer["use_defaults"] = False
    for task in layer["tasks"].values():
        del task["evar"]["layers"]  # a setting of each method
    for method in layer["methods"].values():
        if method["tasks"]:
            method["tasks"] = [name for name in method["tasks"] if name in config.tasks]
    layer["ablations"]["tasks"] = [name for name in config.ablations.tasks if name in config.tasks]
    layer["vlm_methods"] = [name for name in config.vlm_methods if name in config.methods]
    layer["sweep"] = {name: settings for name, settings in layer["sweep"].items() if name in config.methods}
    return layer


class _InputCopier:
    """Copies inputs below `directory`, and rewrites a config's paths. `modules` are those that plug-ins imported."""

    def __init__(self, directory: Path, modules: Collection[Path]) -> None:
        self._directory = directory
        self._modules = modules
        self._plugin_directories: dict[Path, Path] = {}  # the destination of each source directory
        self.external_paths: set[Path] = set()  # the inputs that were not copied

    def is_copy(self, path: Path) -> bool:
        return path.resolve().is_relative_to((self._directory / INPUTS_DIRECTORY).resolve())

    def copy_file(self, source: Path, destination: Path) -> str:
        """Copy `source` to `destination` in the inputs directory, and return its path for the config."""
        target = source if self.is_copy(source) else self._directory / INPUTS_DIRECTORY / destination
        if target != source:
            with write_atomically(target, durable=False) as temporary_path:
                shutil.copyfile(source, temporary_path)
        return f"{CONFIG_DIRECTORY}/{os.path.relpath(target.resolve(), self._directory.resolve())}"

    def _copy_plugin(self, file: Path) -> str:
        """A plug-in imports from its own directory and from the working directory. Its copy has both beside it."""
        source_directory = file.parent.resolve()
        default_destination = Path("plugins", str(len(self._plugin_directories)))
        destination = self._plugin_directories.setdefault(source_directory, default_destination)
        local_modules = [module for module in self._modules if module.is_relative_to(source_directory)]
        working_directory = Path.cwd().resolve()
        for module in self._modules:
            if module not in local_modules and module.is_relative_to(working_directory):
                self.copy_file(module, destination / module.relative_to(working_directory))
        for module in local_modules:  # last, since they take precedence in imports
            self.copy_file(module, destination / module.relative_to(source_directory))
        return self.copy_file(file, destination / file.name)

    def record_external_path(self, path: Path) -> str:
        self.external_paths.add(path.absolute())
        return str(path.absolute())

    def rewrite_paths(self, value: Any, key: str = "") -> Any:
        """Return `value`, the config's entry at `key`, with plug-ins copied and other paths made absolute."""
        if isinstance(value, Mapping) and key != "options":
            return {name: self.rewrite_paths(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.rewrite_paths(item, key) for item in value]
        if not isinstance(value, str) or key not in (*PLUGIN_KEYS, *PATH_KEYS) or not Path(value).exists():
            return value
        if key in PLUGIN_KEYS and value.lower().endswith(".py"):
            return self._copy_plugin(Path(value))
        return value if key in ("detector", "judge") else self.record_external_path(Path(value))


def _describe_environment(records: Collection[JobRecord]) -> dict[str, Any]:
    """Return each distinct value of the jobs' package versions, devices, precisions and hub files."""
    sections: dict[str, dict[str, set[str]]] = {"packages": defaultdict(set), "runtime": defaultdict(set)}
    for record in records:
        for section, values in (("packages", record.packages), ("runtime", record.runtime)):
            for name, value in values.items():
                sections[section][name].add(value)
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        **{
            section: {name: ", ".join(sorted(values)) for name, values in sorted(entries.items())}
            for section, entries in sections.items()
        },
    }


def write_handover(
    plan: Plan, producers: Mapping[str, JobRecord], keep_copy: Callable[[Path], None] | None = None
) -> list[str]:
    """Write the config, inputs and environment of `plan`, and return warnings.

    `producers` has the record of each stored file. `keep_copy` is called before a different config is overwritten.
    """
    records = [record for name, record in producers.items() if name.startswith(f"{plan.backbone}/")]
    config, directory = plan.config, plan.report_directory
    config_path = directory / CONFIG_FILE_NAME
    if config_path.exists() and not is_generated_config(config_path):
        return [f"{config_path} is not a file that a run wrote, so the resolved config was not saved there."]
    read_paths = {
        Path(name).resolve()
        for record in records
        for name, digest in record.also_read.items()
        if digest != MISSING_DIGEST and name.endswith(".py")
    }
    copier = _InputCopier(directory, sorted(path for path in read_paths if path.is_file()))
    layer = dump_config(config)
    for name, dataset in config.datasets.items():
        if dataset.path is None:
            continue
        destination = Path("prompts", name, dataset.path.name)
        if name in plan.shareable_datasets:
            layer["datasets"][name]["path"] = copier.copy_file(dataset.path, destination)
        elif not copier.is_copy(dataset.path):  # it may have been copied before it was marked sensitive
            (directory / INPUTS_DIRECTORY / destination).unlink(missing_ok=True)
    layer = copier.rewrite_paths(layer)
    if (source := config.backbone.source) and find_model_directory(source) == Path(source):
        layer["backbone"]["source"] = copier.record_external_path(Path(source))
    relative_root = os.path.relpath(config.results_dir, directory)
    layer["results_dir"] = CONFIG_DIRECTORY if relative_root == "." else f"{CONFIG_DIRECTORY}/{relative_root}"
    comments = [f"# Not copied: {json.dumps(str(path))}\n" for path in sorted(copier.external_paths)]
    body = yaml.safe_dump(layer, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120)
    text = "".join([HEADER, *comments, body])
    if keep_copy and config_path.read_text(encoding="utf-8") != text:
        keep_copy(config_path)
    write_text(config_path, text)
    write_text(directory / ENVIRONMENT_FILE_NAME, json.dumps(_describe_environment(records), indent=1) + "\n")
    return []
