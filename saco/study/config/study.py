"""A study's complete config, which is validated before any job starts."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from saco.core.config_model import ConfigModel, format_validation_errors
from saco.core.errors import SacoError
from saco.core.names import normalize_name
from saco.methods.base import RECIPES
from saco.prompts.concept import Concept
from saco.prompts.endpoint import Endpoint
from saco.study.config.layers import merge_configs
from saco.study.config.sections import (
    ALL_BENIGN,
    ALL_HARMFUL,
    ALL_TASKS,
    VANILLA,
    Ablations,
    BackboneConfig,
    Count,
    Dataset,
    MethodConfig,
    ModelJob,
    Name,
    Scorers,
    Subset,
    Task,
    Thresholds,
)
from saco.study.datasets.base import TaskKind

ERROR_PREFIX = "The config is not valid.\n"
MAX_REPORTED_ERRORS = 6


class Config(ConfigModel):
    use_defaults: bool = True  # whether it was merged over the default study
    results_dir: Path = Path("results")
    subset: Subset = Subset()
    backbone: BackboneConfig = BackboneConfig()
    split: Literal["evaluation", "validation"] = "evaluation"  # tune settings on the validation split
    shard_size: Count = 1000
    threads: Count = 1
    models_at_once: Count | Literal["gpus"] = 4
    model_job: ModelJob = ModelJob()
    datasets: dict[Name, Dataset]
    tasks: dict[Name, Task] = Field(min_length=1)
    task_defaults: dict[TaskKind, dict[str, Any]] = {}
    methods: dict[Name, MethodConfig]
    scorers: Scorers = Scorers()
    thresholds: Thresholds = Thresholds()
    ablations: Ablations = Ablations()
    sweep: dict[Name, dict[str, Annotated[list[Any], Field(min_length=1)] | None] | None] = {}  # by method and setting
    repeats: int = Field(default=1, ge=1, le=100)  # of each book and each training run, with new seeds
    llm: Endpoint | None = None
    vlm: Endpoint | None = None
    vlm_methods: list[Name] = ["saco"]

    def get_cache_key_fields(self) -> dict[str, Any]:
        # Reports print the config and open none of its files, so paths count as strings.
        return {"as_written": self.model_dump_json()}

    def get_member_tasks(self, task: str) -> list[str]:
        """Return the tasks whose concepts `task` removes: those in its `together`, or else itself."""
        return self.tasks[task].together or [task]

    def get_task_concepts(self, task: str) -> list[Concept]:
        return [self.tasks[member].target_concept for member in self.get_member_tasks(task)]

    def get_selected_tasks(self) -> list[str]:
        """Return the tasks of `subset`. A group brings its first member, the point for one concept in its curve."""
        names = self.subset.tasks or list(self.tasks)
        selected = {*names, *(self.get_member_tasks(name)[0] for name in names)}
        return [name for name in self.tasks if name in selected]

    def get_selected_methods(self, task: str) -> list[str]:
        """Return the methods of `subset` that run on `task`."""
        selected = {VANILLA, *(self.subset.methods or self.methods)}
        return [
            name
            for name, method in self.methods.items()
            if name in selected and method.is_enabled_for(task, self.tasks[task])
        ]

    def list_image_directories(self) -> list[Path]:
        """Return the directories of users' images that the study scores, or reads for FID."""
        directories = [method.image_directory.directory for method in self.methods.values() if method.image_directory]
        for dataset in self.datasets.values():
            if dataset.data_source.lists_images:
                directories += filter(None, (dataset.path, dataset.pictures))
        return directories

    @property
    def generates_images(self) -> bool:
        """Whether any method needs the backbone."""
        return not all(method.image_directory for method in self.methods.values())

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for name, task in self.tasks.items():
            self._check_member_tasks(name, task)
        self._check_reserved_names()
        for name, method in self.methods.items():
            self._check_components(name, method)
        for name, task in self.tasks.items():
            self._check_task_datasets(name, task)
        return self

    def _check_member_tasks(self, name: str, task: Task) -> None:
        harmful_datasets = {
            key for key in task.datasets if key in self.datasets and self.datasets[key].role == "harmful"
        }
        for member in task.together:
            if member not in self.tasks or self.tasks[member].together or self.tasks[member].kind != "object":
                raise ValueError(f"tasks.{name}.together: {member!r} is not a task of one object")
            if missing := harmful_datasets - set(self.tasks[member].datasets):
                raise ValueError(f"tasks.{name} uses the data set {min(missing)!r}, so tasks.{member} must too")

    def _check_reserved_names(self) -> None:
        vanilla = self.methods.get(VANILLA)
        if vanilla is None:
            has_valid_baseline = bool(self.methods) and not self.generates_images
        else:
            has_valid_baseline = (vanilla.type == VANILLA or not self.generates_images) and all(
                vanilla.is_enabled_for(name, task) for name, task in self.tasks.items()
            )
        if not has_valid_baseline:
            raise ValueError("methods needs 'vanilla: {type: vanilla}', which all others are compared with")
        if self.generates_images and self.backbone.source is None:
            raise ValueError("backbone.source can be null only if every method is of type images")
        if ALL_TASKS in self.tasks:
            raise ValueError(f"tasks.{ALL_TASKS}: the name is reserved for the comparisons over all tasks")
        if reserved := {ALL_BENIGN, ALL_HARMFUL} & self.datasets.keys():
            raise ValueError(f"datasets.{min(reserved)}: the name is reserved for the tables' pooled rows")

    def _check_components(self, name: str, method: MethodConfig) -> None:
        for component in method.of:
            if component not in self.methods or self.methods[component].of:
                raise ValueError(f"methods.{name} combines {component!r}, which is not a single method of this config")
            if self.methods[component].image_directory:
                raise ValueError(f"methods.{name} combines {component!r}, whose images are files")
        type_counts = Counter(self.methods[component].type for component in method.of)
        for method_type, count in type_counts.items():
            if count > 1 and RECIPES[method_type].once_per_combination:
                raise ValueError(f"methods.{name} combines {count} methods of type {method_type}, but the limit is 1")

    def _check_task_datasets(self, name: str, task: Task) -> None:
        if unknown := set(task.datasets) - self.datasets.keys():
            raise ValueError(f"tasks.{name} uses the data set {min(unknown)!r}, which is not in 'datasets'")
        datasets = [self.datasets[dataset_name] for dataset_name in task.datasets]
        if not any(dataset.role == "harmful" for dataset in datasets):
            raise ValueError(f"tasks.{name} needs a data set whose role is harmful")
        requires_llm = task.pairs.source == "llm" or any(dataset.data_source.requires_llm for dataset in datasets)
        if requires_llm and self.llm is None:
            raise ValueError(f"tasks.{name} takes prompts from an LLM, so 'llm' must be set")
        for dataset in datasets:
            if dataset.data_source.lists_images and self.generates_images:
                raise ValueError(f"tasks.{name} uses source images, so every method must be of type images")
            if dataset.role == "harmful" and dataset.data_source.kind not in (None, task.kind):
                raise ValueError(f"tasks.{name} is of kind {task.kind}, and cannot use source {dataset.source}")


def _check_listed_names(raw_config: Mapping[str, Any]) -> None:
    """Reject unknown names in lists of tasks or methods. Only `raw_config` has the null entries, which are valid."""

    def check_names(key: str, names: Iterable[str], section: str) -> None:
        for name in names:
            if name not in raw_config[section]:
                known_names = ", ".join(raw_config[section])
                raise SacoError(f"{ERROR_PREFIX}{key}: {name!r} is not among the {section}: {known_names}")

    check_names("vlm_methods", raw_config.get("vlm_methods", ()), "methods")
    check_names("ablations.tasks", raw_config.get("ablations", {}).get("tasks", ()), "tasks")
    check_names("sweep", raw_config.get("sweep", ()), "methods")
    for method_name, method in raw_config["methods"].items():
        if method:
            check_names(f"methods.{method_name}.tasks", method.get("tasks") or (), "tasks")


def _resolve_names(key: str, names: list[str] | None, known_names: Collection[str]) -> list[str] | None:
    """Return those of `known_names` that `names` select, in the config's order. Case and separators are ignored."""
    if names is None:
        return None
    selected = set()
    for name in names:
        matches = [known for known in known_names if normalize_name(known) == normalize_name(name)]
        if not matches:
            raise SacoError(f"{ERROR_PREFIX}subset.{key}: {name!r} is not among the {key}: {', '.join(known_names)}")
        selected.add(name if name in matches else matches[0])
    return [name for name in known_names if name in selected]


def _resolve_subset(config: Config) -> Config:
    tasks = _resolve_names("tasks", config.subset.tasks, config.tasks)
    methods = _resolve_names("methods", config.subset.methods, config.methods)
    for name in methods or ():
        if not any(config.methods[name].is_enabled_for(task, config.tasks[task]) for task in tasks or config.tasks):
            raise SacoError(f"{ERROR_PREFIX}subset.methods: {name!r} runs on none of the selected tasks")
    return config.model_copy(update={"subset": config.subset.model_copy(update={"tasks": tasks, "methods": methods})})


def _reject_task_evar_layers(raw_config: Mapping[str, Any]) -> None:
    for section in ("tasks", "task_defaults"):
        for name, task in raw_config.get(section, {}).items():
            if task and "layers" in (task.get("evar") or {}):
                raise SacoError(f"{ERROR_PREFIX}{section}.{name}.evar.layers: set 'layers' on a method of type evar")


def _apply_task_defaults(task: Any, defaults_by_kind: Any) -> Any:
    if not (isinstance(task, Mapping) and isinstance(defaults_by_kind, Mapping)):
        return task
    defaults = defaults_by_kind.get(str(task.get("kind", "object")))
    return merge_configs(defaults, task) if isinstance(defaults, Mapping) else task


def validate_config(raw_config: Mapping[str, Any]) -> Config:
    """Return the typed config, or raise `SacoError` with the invalid keys.

    A null task, data set or method is removed. Each task is merged over the `task_defaults` of its kind.
    """
    data = dict(raw_config)
    for section in ("tasks", "datasets", "methods"):
        if isinstance(data.get(section), Mapping):
            data[section] = {name: entry for name, entry in data[section].items() if entry is not None}
    if isinstance(data.get("tasks"), Mapping):
        defaults_by_kind = data.get("task_defaults")
        data["tasks"] = {name: _apply_task_defaults(task, defaults_by_kind) for name, task in data["tasks"].items()}
    try:
        config = Config.model_validate(data)
    except ValidationError as error:
        raise SacoError(ERROR_PREFIX + "\n".join(format_validation_errors(error)[:MAX_REPORTED_ERRORS])) from None
    _check_listed_names(raw_config)
    _reject_task_evar_layers(raw_config)
    backbone = config.backbone
    if config.model_job.gpu and backbone.device is None:  # so that no job falls back to the CPU
        backbone = backbone.model_copy(update={"device": "cuda"})
    if not config.generates_images:
        backbone = backbone.model_copy(update={"source": None})
    return _resolve_subset(config).model_copy(update={"backbone": backbone})
