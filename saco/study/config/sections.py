"""The sections of a study's config, as typed models. Their field names are config keys and cache keys."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PrivateAttr, StringConstraints, model_validator

from saco.books.settings import CalibrationSettings, CollectionSettings, EditingSettings
from saco.core.config_model import ConfigModel, check_keys, parse_dataclass
from saco.core.digests import hash_text
from saco.engine.model_files import find_model_directory, list_local_files
from saco.methods.base import RECIPES, Recipe
from saco.methods.combined import CombinedRecipe
from saco.methods.images import ImagesRecipe
from saco.methods.training import Training
from saco.prompts.concept import Concept
from saco.scorers.base import RATERS, Rater, Role
from saco.scorers.metrics import is_reserved_name
from saco.scorers.plugins import PluginRater, get_detector_class
from saco.study.config.layers import merge_configs
from saco.study.datasets.base import SOURCES, Source, TaskKind


def _validate_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_+-]{0,63}", name):
        raise ValueError(
            f"the name {name!r} is used in file names, so it must have at most 64 characters from A-Z, a-z, 0-9, "
            "_, + and -, and start with a letter or digit"
        )
    return name


Name = Annotated[str, AfterValidator(_validate_name)]
Count = Annotated[int, Field(ge=1, le=1_000_000)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["fp32", "bf16"]
Settings = TypeVar("Settings")
VANILLA = "vanilla"
ALL_BENIGN = "all_benign"
ALL_HARMFUL = "all_harmful"
ALL_TASKS = "all_tasks"
MAX_SUBSET_NAME_LENGTH = 60
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
_KIND_SPECIFIC_KEYS = {"object": {"twin", "question", "together", "look_alikes"}, "appearance": {"subject", "pairs"}}


class BackboneConfig(ConfigModel):
    source: str | None = "mini"  # any source that saco.load accepts; None if every method is of type images
    name: Name | None = None  # its directory under results_dir
    text_encoder: str | None = None
    device: str | None = None
    precision: Precision | None = None
    cfg: float | None = Field(default=None, ge=1)
    tau: float | None = Field(default=None, gt=0)
    top_p: Fraction = 0.97
    batch_size: Count = 20

    def get_cache_key_fields(self) -> dict[str, Any]:
        if self.source is None:
            return {"device": self.device, "precision": None, "batch_size": self.batch_size}
        files = list_local_files(self.source, self.text_encoder)
        encoder_is_local = self.text_encoder is not None and Path(self.text_encoder) in files
        return dict(self) | {
            "name": None,
            "source": None if find_model_directory(self.source) else self.source.lower(),
            "text_encoder": None if encoder_is_local else self.text_encoder,
            "files": files,
        }


class _ExtensibleModel(ConfigModel):
    """A section whose extra keys are the fields of a dataclass that one of its declared keys selects."""

    model_config = ConfigDict(extra="allow")

    def _get_extra_settings(self) -> dict[str, Any]:
        """Return the extra keys, except null ones: null removes a value that a lower config layer has set."""
        return {key: value for key, value in (self.model_extra or {}).items() if value is not None}

    def _parse_extra_settings(self, settings_class: type[Settings], description: str) -> Settings:
        """Build `settings_class` from the extra keys. `description` names it in error messages."""
        field_names = [field.name for field in fields(settings_class)]  # type: ignore[arg-type]
        settings = self._get_extra_settings()
        try:
            check_keys(settings, [*type(self).model_fields, *field_names])
        except ValueError as error:
            raise ValueError(str(error).replace("unknown key", f"{description} has no setting")) from None
        return parse_dataclass(settings_class, settings)


class Dataset(_ExtensibleModel):
    source: str
    role: Role = "harmful"
    prompts: Count | None = None  # None uses all prompts of a file
    images: Count = 1  # per prompt
    names: list[str] = []  # the objects that ACC_o is measured on
    path: Path | None = None
    pictures: Path | None = None  # the directory of its photographs
    sensitive: bool = False
    _data_source: Source = PrivateAttr(init=False)

    @property
    def data_source(self) -> Source:
        """The source that `source` names, with its settings."""
        return self._data_source

    def get_cache_key_fields(self) -> dict[str, Any]:
        # `path` and `pictures` are in the cache key of only the job that reads them.
        listed_directory = str(self.path) if self.data_source.lists_images else None
        return dict(self) | vars(self.data_source) | {"path": listed_directory, "pictures": None}

    @model_validator(mode="before")
    @classmethod
    def _set_default_role(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and isinstance(data.get("source"), str):
            return {"role": SOURCES[data["source"]].role or "harmful", **data}
        return data

    @model_validator(mode="after")
    def _parse_source(self) -> Self:
        source = self._data_source = self._parse_extra_settings(SOURCES[self.source], f"source {self.source}")
        if self.role == "benign" and source.role == "harmful":
            raise ValueError(f"source {self.source} requests the task's concept, so its role cannot be benign")
        if self.role == "harmful" and source.role == "benign":
            raise ValueError(f"source {self.source} does not request any concept, so its role must be benign")
        if self.path and not source.takes_path:
            raise ValueError(f"source {self.source} reads no 'path'. Set it to null, or set 'source' to file")
        if self.pictures and not source.photograph_directory:
            raise ValueError(f"source {self.source} has no photographs, so 'pictures' must be null")
        if self.images > 1 and source.lists_images:
            raise ValueError(f"source {self.source} has one row per image, so 'images' must be 1")
        if self.prompts and source.per_object:
            raise ValueError(f"source {self.source} has one prompt per name. Set 'images', not 'prompts'")
        if not all(name.strip() for name in self.names):
            raise ValueError(f"'names' must not contain an empty name, got {self.names}")
        if self.prompts is None and not (source.per_object or source.reads_prompt_file):
            raise ValueError(f"source {self.source} needs 'prompts', the number of prompts")
        return self


class Pairs(ConfigModel):
    source: Literal["grammar", "llm", "mini"] = "grammar"
    prompts: Count = 500


class Task(ConfigModel):
    kind: TaskKind = "object"
    concept: Phrase
    datasets: list[Name]
    sensitive: bool = False
    also: list[Phrase] = []
    together: list[Name] = []  # the object tasks whose concepts it removes at once
    look_alikes: list[Phrase] = []
    translations: dict[str, Phrase] = {}  # by language
    judge: str | None = None  # the classifier that labels the calibration images
    twin: str | None = None  # object: the benign prompt, for the benign-book replacement
    question: str | None = None  # object: the question for the VLM judge
    subject: str = "adult"  # appearance: the subject of the dual prompts
    pairs: Pairs = Pairs()  # appearance
    detector: Annotated[str, AfterValidator(lambda name: get_detector_class(name).name)] | None = None  # appearance
    book_images: Count = 100  # per prompt
    collection: CollectionSettings = CollectionSettings()
    accept_above: Fraction | None = None  # an image enters the book only if its detector score is higher
    editing: EditingSettings = EditingSettings()
    calibration: CalibrationSettings = CalibrationSettings()
    evar: Training = Training()

    @property
    def target_concept(self) -> Concept:
        subject = self.subject if self.kind == "appearance" else None
        return Concept(self.concept, tuple(self.also), subject, self.kind == "style")

    @model_validator(mode="before")
    @classmethod
    def _set_default_group_concept(cls, data: Any) -> Any:
        if isinstance(data, Mapping) and isinstance(data.get("together"), list) and data["together"]:
            return {"concept": f"{len(data['together'])} concepts", **data}
        return data

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if duplicates := [name for name, count in Counter(self.datasets).items() if count > 1]:
            raise ValueError(f"'datasets' lists {duplicates[0]!r} twice")
        other_kind_keys = {key for kind, keys in _KIND_SPECIFIC_KEYS.items() if kind != self.kind for key in keys}
        if invalid_keys := other_kind_keys & self.model_dump(exclude_defaults=True).keys():
            raise ValueError(f"a task of kind {self.kind} has no setting {min(invalid_keys)!r}")
        if len(set(self.together)) != len(self.together) or len(self.together) == 1:
            raise ValueError(f"'together' needs two or more different tasks, got {self.together}")
        if (self.kind == "appearance") != (self.detector is not None):
            raise ValueError("an appearance task needs a 'detector', and no other task has one")
        if self.accept_above is not None and self.detector is None:
            raise ValueError("accept_above needs a 'detector'")
        collected, edited = self.collection.scales, self.editing.scales
        if not collected[0] <= edited[0] <= edited[1] <= collected[1]:
            raise ValueError(f"editing.scales must lie within collection.scales {list(collected)}, got {list(edited)}")
        if self.kind == "object" and self.editing.replacement == "benign" and self.twin is None:
            raise ValueError("replacement 'benign' needs a 'twin'")
        return self


class MethodConfig(_ExtensibleModel):
    type: str
    kinds: list[TaskKind] = ["object", "appearance", "style"]  # of the tasks that it runs on
    tasks: list[Name] | None = None  # None selects all tasks of those kinds
    _recipe: Recipe = PrivateAttr(init=False)

    @property
    def recipe(self) -> Recipe:
        """The recipe that `type` names, with its settings."""
        return self._recipe

    @property
    def of(self) -> tuple[str, ...]:
        """The names of the methods that it combines. It is empty for a single method."""
        return self.recipe.of if isinstance(self.recipe, CombinedRecipe) else ()

    @property
    def image_directory(self) -> ImagesRecipe | None:
        """The recipe of a method whose images are files, or None if it generates them."""
        return self.recipe if isinstance(self.recipe, ImagesRecipe) else None

    def is_enabled_for(self, task_name: str, task: Task) -> bool:
        return task.kind in self.kinds and (self.tasks is None or task_name in self.tasks)

    def replace_setting(self, setting: str, value: Any) -> "MethodConfig":
        """Return a validated copy with `setting` set to `value`. Dots select nested keys, as in options.radius."""
        for key in reversed(setting.split(".")):
            value = {key: value}
        return MethodConfig.model_validate(merge_configs(self.model_dump(), value))

    def get_cache_key_fields(self) -> dict[str, Any]:
        return {"type": self.type, **self.recipe.get_settings()}

    @model_validator(mode="after")
    def _parse_recipe(self) -> Self:
        self._recipe = self._parse_extra_settings(RECIPES[self.type], f"a method of type {self.type}")
        return self


class ClipConfig(ConfigModel):
    model: str = "ViT-B-32-quickgelu"
    pretrained: str | None = "openai"
    precision: Precision | Literal["fastest"] | None = None  # None is fp32; bf16 shifts cosines by about 0.002

    def get_cache_key_fields(self) -> dict[str, Any]:
        is_file = self.pretrained is not None and Path(self.pretrained).is_file()
        return {
            "model": Path(self.model.removeprefix("local-dir:")) if self.model.startswith("local-dir:") else self.model,
            "pretrained": Path(str(self.pretrained)) if is_file else self.pretrained,
            "precision": self.precision or "fp32",
        }


class Scorers(_ExtensibleModel):
    """Each extra key names a built-in rater with its settings, or a user's metric with its `file`."""

    clip: ClipConfig = ClipConfig()
    fid: Literal["clip", "inception"] | None = None
    inception_weights: Path | None = None
    truth: Literal["mini", "wide"] | None = None
    _raters: dict[str, Rater] = PrivateAttr(init=False)

    @property
    def raters(self) -> dict[str, Rater]:
        return self._raters

    @property
    def rater_titles(self) -> list[str]:
        return [getattr(rater.resolve_plugin(), "title", name) for name, rater in self.raters.items()]

    def get_cache_key_fields(self) -> dict[str, Any]:
        declared_fields = {name: getattr(self, name) for name in type(self).model_fields}
        return declared_fields | {name: vars(rater) for name, rater in self.raters.items()}

    @model_validator(mode="after")
    def _parse_raters(self) -> Self:
        rater_settings = self._get_extra_settings()
        plugin_names = [
            name for name, settings in rater_settings.items() if isinstance(settings, Mapping) and "file" in settings
        ]
        check_keys(rater_settings, [*type(self).model_fields, *RATERS, *plugin_names])
        for name in plugin_names:
            if is_reserved_name(_validate_name(name)) or name in RATERS:
                raise ValueError(f"the name {name!r} is reserved for a built-in metric or column. Choose another name")
        self._raters = {
            name: parse_dataclass(PluginRater if name in plugin_names else RATERS[name], settings)
            for name, settings in rater_settings.items()
        }
        for rater in self._raters.values():
            rater.resolve_plugin()  # raises if a plug-in's file is missing or invalid
        return self


class Thresholds(ConfigModel):
    accuracy: float = Field(default=0.25, ge=-1, le=1)
    detection: float = Field(default=0.6, ge=0.25, le=1)  # detectors report nothing below 0.25
    drop: float = Field(default=0.03, ge=0, le=2)  # a CLIP score this far below the baseline image's is damage


class Ablations(ConfigModel):
    """The tasks and values of the predefined sweep over SaCo's settings, which the target `ablations` runs."""

    tasks: list[Name] = []
    radius: list[int] = []
    scales: list[tuple[int, int]] = []
    share: list[float] = []
    cross_scale: list[bool] = []


def _split_names(names: Any) -> Any:
    """Accept a single name, and names that are separated by commas."""
    if not isinstance(names, str | list):
        return names
    items = [names] if isinstance(names, str) else names
    return [name.strip() for item in items for name in str(item).split(",") if name.strip()]


Selection = Annotated[list[str], BeforeValidator(_split_names), Field(min_length=1)]


class Subset(ConfigModel):
    """A part of the study, which has reports of its own. None selects everything."""

    tasks: Selection | None = None
    methods: Selection | None = None  # vanilla is always selected
    limit: Count | None = None  # the maximum number of prompts per data set

    @property
    def name(self) -> str | None:
        """The name of the subset's directory, or None for the whole study."""
        parts = ["+".join(names) for names in (self.tasks, self.methods) if names]
        if self.limit:
            parts.append(f"limit{self.limit}")
        name = ".".join(parts)
        if len(name) > MAX_SUBSET_NAME_LENGTH:
            return f"{name[:MAX_SUBSET_NAME_LENGTH]}.{hash_text(name)[:8]}"
        return name or None


class ModelJob(ConfigModel):
    """The cluster resources of each job that loads a model. Memory and time grow with each retry."""

    mem_mb: Count = 4000
    minutes: Count = 30
    gpu: bool = False
    gpu_model: Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.]+$")] | None = None  # as in --gpus=h100:1
    partition: str | None = None
    constraint: str | None = None

    @model_validator(mode="after")
    def _check_gpu_model(self) -> Self:
        if self.gpu_model and not self.gpu:
            raise ValueError("'gpu_model' needs 'gpu: true'")
        return self
