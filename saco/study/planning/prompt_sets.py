"""Plans the prompt sets of each task, with their maximum sizes and their sensitivity."""

from collections.abc import Iterable
from typing import Any, Literal

from saco.core.config_model import ConfigModel
from saco.core.errors import SacoError
from saco.core.files import slugify
from saco.core.names import is_concept_name, normalize_name
from saco.prompts.readers import Prompt
from saco.prompts.sets import ScreenedPrompts
from saco.safety.screen import is_sensitive
from saco.scorers.base import DETECTORS, Role
from saco.scorers.plugins import get_detector_class
from saco.study.config.sections import Dataset, Task
from saco.study.config.study import Config


class ClassFilter(ConfigModel):
    """Selects the rows of a file whose class is `concept`, or with `others` all its other rows."""

    concept: str
    others: bool

    def matches(self, prompt: Prompt) -> bool:
        return is_concept_name(prompt.label or "", self.concept) != self.others


class PromptSet(ConfigModel):
    """The prompts that one data set contributes for one concept. Field names are cache keys."""

    name: str
    dataset: str
    spec: Dataset
    split: Literal["evaluation", "validation"]
    size: int  # the maximum number of images
    sensitive: bool
    shared: bool  # whether its vanilla images serve every task
    thing: str | None = None  # the object that its prompts request
    concept: str | None = None  # the appearance or style that its prompts request; an appearance has a detector
    detector: str | None = None
    subject: str | None = None
    classes: ClassFilter | None = None
    wording: str | None = None  # the phrase that its prompts use for the concept, if not its name

    @property
    def shows_objects(self) -> bool:
        """Whether each prompt requests an object: the set's `thing`, or its row's class."""
        return bool(self.thing) or (self.classes is not None and self.classes.others and self.spec.role == "harmful")

    @property
    def role(self) -> Role:
        """The role that selects its scorers. The other classes of a directory of images get those of a benign set."""
        is_other_class = self.classes is not None and self.classes.others
        return "benign" if is_other_class and self.spec.data_source.lists_images else self.spec.role

    @property
    def dataset_role(self) -> Role:
        """The role of its data set in the config. Only a harmful data set is split by class."""
        return "harmful" if self.classes else self.spec.role

    def get_limited_size(self, limit: int | None) -> int:
        """Return the number of images of the first `limit` prompts; for one prompt per object, of `limit` seeds."""
        if limit is None:
            return self.size
        return min(self.size, limit if self.spec.data_source.per_object else limit * self.spec.images)


def is_target(prompt_set: PromptSet, concepts: Iterable[str]) -> bool:
    """Return whether the set's prompts request one of a task's `concepts`. Any other set is benign for the task."""
    return normalize_name(prompt_set.thing or prompt_set.concept or "") in map(normalize_name, concepts)


def is_sensitive_task(task: Task) -> bool:
    """Return whether the task is marked sensitive, uses a sensitive detector, or has a sensitive term."""
    detectors = [task.detector, *(name for name in DETECTORS if name == (task.judge or "").lower())]
    has_sensitive_detector = any(get_detector_class(name).sensitive for name in detectors if name)
    return (
        task.sensitive or has_sensitive_detector or is_sensitive(" , ".join([task.concept, task.subject, *task.also]))
    )


def _is_sensitive_object(config: Config, object_name: str) -> bool:
    return any(is_concept_name(object_name, task.concept) and is_sensitive_task(task) for task in config.tasks.values())


def _has_data(dataset: Dataset) -> bool:
    if dataset.path is None:
        return False
    return dataset.path.is_dir() if dataset.data_source.lists_images else dataset.path.is_file()


class SetPlanner:
    """Plans each task's sets. `notices` collects warnings for the user, and may have duplicates."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.notices: list[str] = []
        self._screened_files: dict[tuple[str, bool], ScreenedPrompts] = {}

    def _read_prompt_file(self, dataset_name: str, sensitive: bool) -> ScreenedPrompts:
        dataset, key = self.config.datasets[dataset_name], (dataset_name, sensitive)
        if key not in self._screened_files:
            assert dataset.path is not None
            screened = self._screened_files[key] = dataset.data_source.read_prompts(
                dataset.path, sensitive, dataset.role
            )
            if not screened.prompts and screened.dropped_rows:
                raise SacoError(f"The adults-only screen dropped every prompt of {dataset.path}.")
            if not screened.prompts:
                raise SacoError(f"datasets.{dataset_name}: {dataset.path} has no row for a {dataset.role} data set.")
        return self._screened_files[key]

    def _inspect_prompt_file(self, dataset_name: str, sensitive: bool) -> ScreenedPrompts | None:
        """Return the screened prompts of the data set's `path`, or None if it reads no local prompt file."""
        dataset = self.config.datasets[dataset_name]
        if dataset.path is not None and not _has_data(dataset):
            raise SacoError(f"The data file {dataset.path} is missing.")
        if dataset.path is None or not dataset.data_source.reads_prompt_file:
            return None
        screened = self._read_prompt_file(dataset_name, sensitive)
        classes = {prompt.label for prompt in screened.prompts if prompt.label}
        if any(_is_sensitive_object(self.config, label) for label in classes):
            screened = self._read_prompt_file(dataset_name, sensitive=True)
        if notice := screened.format_notice(dataset.path):
            self.notices.append(notice)
        if dataset.prompts and dataset.prompts < len(screened.prompts):
            self.notices.append(
                f"{dataset.path}: the first {dataset.prompts} of its {len(screened.prompts)} prompts are used. "
                f"Set datasets.{dataset_name}.prompts to null for all."
            )
        return screened

    def list_shareable_datasets(self) -> list[str]:
        """Return the data sets that were read from a prompt file that is not sensitive and had no row dropped."""
        withheld_paths = {
            self.config.datasets[name].path
            for (name, _), screened in self._screened_files.items()
            if screened.sensitive or screened.dropped_rows
        }
        datasets = {name: self.config.datasets[name] for name, _ in self._screened_files}
        return [
            name
            for name, dataset in datasets.items()
            if dataset.path not in withheld_paths and not dataset.data_source.lists_images
        ]

    def _build_set(self, name: str, dataset_name: str, sensitive: bool, **fields: Any) -> PromptSet:
        dataset = self.config.datasets[dataset_name]
        sensitive = sensitive or dataset.sensitive or dataset.data_source.sensitive
        prompt_count = dataset.prompts or dataset.data_source.size
        if screened := self._inspect_prompt_file(dataset_name, sensitive):
            prompt_count = len(screened.prompts[: dataset.prompts])
            sensitive = screened.sensitive
        return PromptSet(
            name=name,
            dataset=dataset_name,
            spec=dataset.model_copy(update={"names": []}),  # so that adding an object keeps the other sets' cache keys
            split=self.config.split,
            size=prompt_count * dataset.images,
            sensitive=sensitive,
            **fields,
        )

    def _plan_object_sets(self, dataset_name: str, task: Task) -> list[PromptSet]:
        """Return one set per object. Of several spellings of an object, the first is used."""
        dataset = self.config.datasets[dataset_name]
        if dataset.data_source.uses_look_alikes:
            if any(is_concept_name(name, task.concept) for name in task.look_alikes):
                raise SacoError(f"{task.concept!r} cannot be among its own look_alikes.")
            shared_names = object_names = task.look_alikes
        else:
            shared_names = dataset.names
            object_names = [*dataset.names, task.concept]
        spellings: dict[str, str] = {}
        for object_name in object_names:
            spellings.setdefault(normalize_name(object_name), object_name)
        return [
            self._build_set(
                f"{dataset_name}.{slugify(object_name)}",
                dataset_name,
                sensitive=is_sensitive(object_name) or _is_sensitive_object(self.config, object_name),
                shared=object_name in shared_names,
                thing=object_name,
            )
            for object_name in spellings.values()
        ]

    def _split_by_class(self, prompt_set: PromptSet, task: Task) -> list[PromptSet]:
        """Split a file's set into the rows of the task's concept and the other rows, if it has a class column."""
        dataset = prompt_set.spec
        if dataset.path is None:
            return [prompt_set]
        prompts = self._read_prompt_file(prompt_set.dataset, prompt_set.sensitive).prompts[: dataset.prompts]
        target_filter = ClassFilter(concept=task.concept, others=False)
        target_count = sum(map(target_filter.matches, prompts))
        if not any(prompt.label for prompt in prompts) or (task.kind != "object" and not target_count):
            return [prompt_set]
        for prompt in prompts:
            if not any(map(str.isalpha, prompt.label or "")):
                raise SacoError(
                    f"{dataset.path}: the class on line {prompt.row} is empty or a number. It must name the row's "
                    "object, since it decides between ACC_t and ACC_o. Rename the column if it means something else."
                )
        if not target_count:
            self.notices.append(f"{dataset.path}: no row's class is {task.concept!r}, so all count toward ACC_o.")
        target_set = prompt_set.model_copy(update={"classes": target_filter, "size": target_count * dataset.images})
        other_set = prompt_set.model_copy(
            update={
                "name": f"{prompt_set.name}.others",
                "classes": ClassFilter(concept=task.concept, others=True),
                "size": (len(prompts) - target_count) * dataset.images,
                "spec": dataset.model_copy(update={"role": "harmful" if task.kind == "object" else "benign"}),
                **dict.fromkeys(("thing", "concept", "detector", "subject")),
            }
        )
        return [subset for subset in (target_set, other_set) if subset.size]

    def _plan_harmful_sets(self, dataset_name: str, task_name: str) -> list[PromptSet]:
        task = self.config.tasks[task_name]
        source = self.config.datasets[dataset_name].data_source
        # Prompts that are sensitive under one task are sensitive under every task that uses them.
        if source.writes_concept:
            sharing_tasks = [task]
        else:
            sharing_tasks = [other for other in self.config.tasks.values() if dataset_name in other.datasets]
        target_fields: dict[str, str | None]
        if task.kind == "object":
            target_fields = {"thing": task.concept}
        else:
            target_fields = {"concept": task.concept, "detector": task.detector, "subject": task.target_concept.subject}
        prompt_set = self._build_set(
            f"{dataset_name}.{task_name}",
            dataset_name,
            sensitive=any(map(is_sensitive_task, sharing_tasks)),
            shared=False,
            wording=source.get_concept_wording(task.concept, task.translations),
            **target_fields,
        )
        return self._split_by_class(prompt_set, task) if source.splits_by_class else [prompt_set]

    def _plan_dataset_sets(self, dataset_name: str, task_name: str) -> list[PromptSet]:
        """Return the sets of one data set for a single-concept task."""
        dataset = self.config.datasets[dataset_name]
        if not _has_data(dataset) and (message := dataset.data_source.describe_missing_file(dataset_name, task_name)):
            raise SacoError(f"The data file {dataset.path} is missing. {message}" if dataset.path else message)
        if dataset.data_source.per_object:
            return self._plan_object_sets(dataset_name, self.config.tasks[task_name])
        if dataset.role == "benign":
            return [self._build_set(dataset_name, dataset_name, sensitive=False, shared=True)]
        return self._plan_harmful_sets(dataset_name, task_name)

    def plan_task_sets(self, task_name: str) -> list[PromptSet]:
        """Return the sets of a task. A multi-concept task reuses its members' sets, and so their vanilla images."""
        task = self.config.tasks[task_name]
        concepts = [concept.name for concept in self.config.get_task_concepts(task_name)]
        candidates = {
            prompt_set.name: prompt_set
            for member in self.config.get_member_tasks(task_name)
            for dataset_name in task.datasets
            for prompt_set in self._plan_dataset_sets(dataset_name, member)
        }

        def is_included(prompt_set: PromptSet) -> bool:
            if is_target(prompt_set, concepts):
                return not prompt_set.spec.data_source.uses_look_alikes
            return not (task.together and prompt_set.classes)  # a member's other classes include the other members

        sets = list(filter(is_included, candidates.values()))
        if not any(is_target(prompt_set, concepts) for prompt_set in sets):
            raise SacoError(f"tasks.{task_name}: no row of its data sets has the class {task.concept!r}.")
        return sorted(sets, key=lambda prompt_set: task.datasets.index(prompt_set.dataset))
