"""Plans which methods run on each task, and the books and weights that each is built from."""

from dataclasses import replace
from pathlib import Path

from saco.methods.base import Recipe
from saco.methods.training import Training
from saco.methods.training_inputs import find_training_inputs
from saco.scorers.plugins import get_detector_class
from saco.study.config.sections import VANILLA, MethodConfig
from saco.study.config.study import Config
from saco.study.planning.claims import plan_claim_sweep
from saco.study.planning.jobs import MethodPart, MethodSpec
from saco.study.planning.label_sources import select_judge
from saco.study.planning.paths import ABLATIONS_DIRECTORY, CLAIMS_DIRECTORY, SWEEPS_DIRECTORY, ResultPaths
from saco.study.planning.prompt_sets import is_sensitive_task
from saco.study.planning.sweeps import Sweep, plan_ablation_sweep, plan_config_sweep


class MethodPlan(ResultPaths):
    """The methods of a study. A method's name is a key of the config's `methods`, or the name of a variant.

    - `tasks`: the names of the tasks that the config's `subset` selects.
    - `sweeps`: the ablations, the config's sweep and the variants for the claims,
      by the directory of their summaries.
    - `variants`: the variants of the config's sweep, by name.
    - `method_configs`, `recipes`: those of every method and every variant, by name.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tasks = config.get_selected_tasks()
        self.sweeps = {
            ABLATIONS_DIRECTORY: plan_ablation_sweep(config) if config.generates_images else Sweep([], []),
            SWEEPS_DIRECTORY: plan_config_sweep(config),
            CLAIMS_DIRECTORY: plan_claim_sweep(config),
        }
        self.variants = {variant.name: variant for variant in self.sweeps[SWEEPS_DIRECTORY].variants}
        self._all_variants = {variant.name: variant for sweep in self.sweeps.values() for variant in sweep.variants}
        self.method_configs = config.methods | {name: variant.config for name, variant in self._all_variants.items()}
        self.recipes = {name: method.recipe.resolve_plugin() for name, method in self.method_configs.items()}
        self._weights_owners = {name: self._find_weights_owner(name) for name in self.method_configs}

    def get_base_method(self, name: str) -> str | None:
        """Return the config's method that `name` is or varies. An ablation has none."""
        return self._all_variants[name].method if name in self._all_variants else name

    def _find_weights_owner(self, name: str) -> str:
        """Return the method whose weights `name` uses: itself, or a variant's base method if both train alike."""
        variant = self._all_variants.get(name)
        if variant is None or variant.method is None:
            return name
        if variant.setting == "file" or not self.recipes[name].needs().weights:
            return name
        inputs = find_training_inputs(self.recipes[name])
        is_shared = inputs is not None and inputs == find_training_inputs(self.recipes[variant.method])
        return variant.method if is_shared else name

    def get_task_methods(self, task: str) -> list[str]:
        """Return the names of the selected methods that run on `task`."""
        return self.config.get_selected_methods(task)

    def get_generating_methods(self, task: str) -> list[str]:
        """Like `get_task_methods`, without the methods whose images are files."""
        return [name for name in self.get_task_methods(task) if not self.config.methods[name].image_directory]

    def has_method_type(self, method_type: str) -> bool:
        """Return whether a selected method has the type `method_type`."""
        names = {name for task in self.tasks for name in self.get_task_methods(task)}
        return any(self.config.methods[name].type == method_type for name in names)

    def get_task_variants(self, task: str, directory: str = SWEEPS_DIRECTORY) -> dict[str, str]:
        """Return the name, by label, of each variant that the sweep in `directory` runs on `task`."""
        sweep = self.sweeps[directory]
        if task not in sweep.tasks:
            return {}
        methods = self.get_task_methods(task)
        return {
            variant.label: variant.name
            for variant in sweep.variants
            if (variant.method is None or variant.method in methods)
            and (variant.tasks is None or task in variant.tasks)
        }

    def get_configured_methods(self, task: str) -> list[str]:
        """Return the names of the methods, and of the variants in the config's `sweep`, that run on `task`."""
        return [*self.get_task_methods(task), *self.get_task_variants(task).values()]

    def _get_components(self, name: str) -> tuple[str, ...]:
        return self.method_configs[name].of or (name,)

    def get_repeat_count(self, name: str) -> int:
        """Return the config's `repeats` if the method has a seeded book or weights, and otherwise 1.

        An ablation runs once.
        """
        if self.get_base_method(name) is None:
            return 1
        for component in self._get_components(name):
            recipe = self.recipes[component]
            if recipe.has_seed and (recipe.needs().book or recipe.needs().weights):
                return self.config.repeats
        return 1

    def is_sensitive(self, task: str) -> bool:
        """Return whether `task` or any of its member tasks is sensitive."""
        return any(is_sensitive_task(self.config.tasks[name]) for name in (task, *self.config.get_member_tasks(task)))

    def get_single_concept_tasks(self, kind: str | None = None) -> list[str]:
        """Return the tasks that remove one concept, of `kind` or of any kind."""
        tasks = self.config.tasks
        return [name for name in self.tasks if not tasks[name].together and kind in (None, tasks[name].kind)]

    def _get_peer_tasks(self, task: str) -> list[str]:
        return self.get_single_concept_tasks(self.config.tasks[task].kind)

    def get_featured_tasks(self, kind: str | None = None) -> list[str]:
        """Return the tasks that figures show: those with more than half the largest method count of their kind."""
        method_counts = {task: len(self.get_task_methods(task)) for task in self.get_single_concept_tasks()}
        return [
            task
            for task in self.get_single_concept_tasks(kind)
            if 2 * method_counts[task] > max(method_counts[peer] for peer in self._get_peer_tasks(task))
        ]

    def get_common_tasks(self) -> list[str]:
        """Return the tasks on which methods can be ranked, because every method of their kind runs on them."""
        methods = {task: set(self.get_task_methods(task)) for task in self.get_single_concept_tasks()}
        common_tasks = [
            task for task in methods if all(methods[peer] <= methods[task] for peer in self._get_peer_tasks(task))
        ]
        return common_tasks or self.get_featured_tasks()

    def get_trained_methods(self) -> list[tuple[str, str]]:
        """Return each task and method name that has its own weights to train."""
        return [
            (task, name)
            for task in self.tasks
            for name in self.get_configured_methods(task)
            if self._weights_owners[name] == name and self.recipes[name].needs().weights
        ]

    def get_calibrated_tasks(self) -> list[str]:
        """Return the tasks whose calibrated book is used by one of the config's methods."""
        calibrated_tasks = []
        for task in self.tasks:
            components = [component for name in self.get_task_methods(task) for component in self._get_components(name)]
            if any(self.recipes[component].needs().book == "calibrated" for component in components):
                calibrated_tasks += self.config.get_member_tasks(task)
        return list(dict.fromkeys(calibrated_tasks))

    def get_labelling_judges(self) -> list[str | Path]:
        """Return the classifiers that label calibration images or that a method calls."""
        if not any(recipe.needs().book == "calibrated" or recipe.needs().labels for recipe in self.recipes.values()):
            return []
        return list(dict.fromkeys(select_judge(self.config, task) for task in self.tasks))

    def get_training_settings(self, task: str, method: str, repeat: int = 0) -> Training:
        task_settings = self.config.tasks[task].evar
        return self.recipes[method].training(replace(task_settings, seed=task_settings.seed + repeat))

    def build_subject_spec(self, task: str) -> MethodSpec:
        """Return a spec with the concepts and the sensitivity of `task`, and no method."""
        return MethodSpec(concepts=self.config.get_task_concepts(task), sensitive=self.is_sensitive(task))

    def _build_part(
        self, task: str, method: MethodConfig, recipe: Recipe, name: str = "", repeat: int = 0
    ) -> MethodPart:
        needs = recipe.needs()
        members = self.config.get_member_tasks(task)
        for member in members:
            member_config = self.config.tasks[member]
            has_benign_prompts = member_config.kind != "object" or member_config.twin is not None
            recipe.check(member_config.collection.scales, has_benign_prompts)
        books = [self.get_book_path(member, needs.book == "calibrated", repeat) for member in members]
        weights = (
            self.get_weights_path(task, method.type, self._weights_owners[name], repeat) if needs.weights else None
        )
        return MethodPart(
            config=method.model_copy(update={"kinds": [], "tasks": None}),
            books=books if needs.book else [],
            weights=weights,
            judge=needs.judge and get_detector_class(needs.judge).name,
            labelled_by=[select_judge(self.config, member) for member in members] if needs.labels else [],
        )

    def build_method_spec(self, task: str, name: str, repeat: int = 0) -> MethodSpec:
        """Return the spec of the method or variant `name` on `task`. Raise `SacoError` if a setting is invalid."""
        if self.method_configs[name].type == VANILLA:
            return MethodSpec()
        parts = []
        for component in self._get_components(name):
            self.get_training_settings(task, component, repeat)  # raises before any job starts
            method, recipe = self.method_configs[component], self.recipes[component]
            parts.append(self._build_part(task, method, recipe, component, repeat))
        spec = self.build_subject_spec(task).model_copy(update={"parts": parts})
        variant = self._all_variants.get(name)
        if variant is not None and variant.book_share is not None:
            return spec.replace_books([self.get_ablation_book_path(task, variant.book_share)])
        if variant is not None and variant.merges_books:
            is_calibrated = self.recipes[name].needs().book == "calibrated"
            return spec.replace_books([self.get_book_path(member, is_calibrated) for member in variant.tasks or ()])
        return spec

    def build_saco_spec(self, task: str, **settings: object) -> MethodSpec:
        """Return SaCo with `settings` on `task`, as the paper's figures need it even if the config lists no SaCo."""
        method = MethodConfig.model_validate({"type": "saco", **settings})
        part = self._build_part(task, method, method.recipe)
        return self.build_subject_spec(task).model_copy(update={"parts": [part]})
