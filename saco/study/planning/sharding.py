"""Splits the prompt sets of each task and method into shards of whole batches."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import product

from saco.study.config.sections import VANILLA
from saco.study.config.study import Config
from saco.study.planning.jobs import SHARED_DIRECTORY, MethodPart, MethodSpec, Shard, Slice
from saco.study.planning.methods import MethodPlan
from saco.study.planning.paths import CLAIMS_DIRECTORY, SUMMARIES_DIRECTORY
from saco.study.planning.prompt_sets import PromptSet, SetPlanner, is_target

Runs = dict[tuple[str, str], list[list[Shard]]]  # by task and method label, the shards of each repeat


def _needs_comparison(prompt_set: PromptSet, concepts: list[str] | None) -> bool:
    """Return whether a task can compare the set's images with their baseline images. See `_split_into_shards`."""
    if concepts:
        return is_target(prompt_set, concepts)
    return bool(prompt_set.thing) and not prompt_set.spec.data_source.uses_look_alikes


def _find_overlapping(shard: Shard, others: Iterable[Shard]) -> list[Shard]:
    return [other for other in others if other.overlaps(shard)]


class ShardPlan(MethodPlan):
    """The prompt sets and shards of a study.

    A subset is planned from the whole study, so a shard that both have is the same job in both.

    - `sets`: the prompt sets of each task.
    - `all_sets`: by name, every prompt set of the selected tasks, and those that share a vanilla shard with one.
    - `notices`: warnings about the data sets, for the user.
    - `shareable_datasets`: the data sets whose prompt file may be copied into the results directory.
    """

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        planner = SetPlanner(config)
        self.sets = {task: planner.plan_task_sets(task) for task in config.tasks}
        self.all_sets = {prompt_set.name: prompt_set for task in self.tasks for prompt_set in self.sets[task]}
        for shard in self._get_vanilla_shards(list(self.all_sets.values())):
            self.all_sets |= {shard_slice.prompt_set.name: shard_slice.prompt_set for shard_slice in shard.slices}
        self.notices = list(dict.fromkeys(planner.notices))
        self.shareable_datasets = planner.list_shareable_datasets()

    def get_concept_names(self, task: str) -> list[str]:
        return [concept.name for concept in self.config.get_task_concepts(task)]

    def get_target_sets(self, task: str) -> list[PromptSet]:
        concepts = self.get_concept_names(task)
        return [prompt_set for prompt_set in self.sets[task] if is_target(prompt_set, concepts)]

    def _group_slices(self, sets: Sequence[PromptSet], concepts: list[str] | None) -> list[list[Slice]]:
        """Cut `sets` at batch boundaries, into groups of about `shard_size` images."""
        batch_size = self.config.backbone.batch_size
        groups: list[list[Slice]] = []
        remaining_batches = 0
        for prompt_set in sets:
            path = self.get_prompts_path(prompt_set.name)
            compare = _needs_comparison(prompt_set, concepts)
            start = 0
            while start < prompt_set.size:
                if remaining_batches == 0:
                    groups.append([])
                    remaining_batches = max(self.config.shard_size // batch_size, 1)
                stop = min(start + remaining_batches * batch_size, prompt_set.size)
                groups[-1].append(Slice(prompt_set=prompt_set, file=path, start=start, stop=stop, compare=compare))
                remaining_batches -= math.ceil((stop - start) / batch_size)
                start = stop
        return groups

    def _split_into_shards(
        self, directory: str, method: MethodSpec, sets: Sequence[PromptSet], task: str | None
    ) -> list[Shard]:
        """Sensitive and benign sets get separate shards. If `task` is None, the shards can serve any task."""
        concepts = None if task is None else self.get_concept_names(task)
        shards = []
        for is_sensitive, role in product((False, True), ("harmful", "benign")):
            selected_sets = [
                prompt_set
                for prompt_set in sets
                if prompt_set.sensitive == is_sensitive and prompt_set.spec.role == role
            ]
            prefix = "sensitive-" if is_sensitive else ""
            if role == "benign" and task is not None:
                prefix += "benign-"
            for index, slices in enumerate(self._group_slices(selected_sets, concepts)):
                shards.append(Shard(name=f"{directory}/{prefix}{index}", method=method, slices=slices))
        return shards

    def _cut_slices(self, shard: Shard) -> list[Slice]:
        """Return the parts of the shard's slices that lie within the subset's `limit`."""
        slices = []
        for shard_slice in shard.slices:
            stop = min(shard_slice.stop, shard_slice.prompt_set.get_limited_size(self.config.subset.limit))
            if stop > shard_slice.start:
                slices.append(shard_slice.model_copy(update={"stop": stop}))
        return slices

    def _apply_limit(self, shards: list[Shard]) -> list[Shard]:
        """Cut `shards` to the subset's `limit`. One whose job then differs from the whole study's gets a new name."""
        if self.config.subset.limit is None:
            return shards
        limited_shards = []
        for shard in shards:
            baselines = _find_overlapping(shard, self._whole_vanilla_shards)
            if all(self._cut_slices(other) == other.slices for other in (shard, *baselines)):
                limited_shards.append(shard)
            elif slices := self._cut_slices(shard):
                directory, _, index = shard.name.rpartition("/")
                name = f"{directory}.limit{self.config.subset.limit}/{index}"
                limited_shards.append(Shard(name=name, method=shard.method, slices=slices))
        return limited_shards

    @cached_property
    def baseline_spec(self) -> MethodSpec:
        """The spec of vanilla, which is the same for every task."""
        method = self.config.methods.get(VANILLA)
        return MethodSpec(parts=[MethodPart(config=method)] if method and method.image_directory else [])

    @cached_property
    def _whole_vanilla_shards(self) -> list[Shard]:
        """A shared set is generated once for all tasks, and any other with its single-concept task."""
        if VANILLA not in self.config.methods:
            return []
        sets_by_name = {prompt_set.name: prompt_set for sets in self.sets.values() for prompt_set in sets}
        shared_sets = [prompt_set for _, prompt_set in sorted(sets_by_name.items()) if prompt_set.shared]
        shards = []
        for dataset in sorted({prompt_set.dataset for prompt_set in shared_sets}):
            dataset_sets = [prompt_set for prompt_set in shared_sets if prompt_set.dataset == dataset]
            shards += self._split_into_shards(f"{SHARED_DIRECTORY}/{dataset}", self.baseline_spec, dataset_sets, None)
        for task in (name for name, task in self.config.tasks.items() if not task.together):
            planned_names = {shard_slice.prompt_set.name for shard in shards for shard_slice in shard.slices}
            new_sets = [prompt_set for prompt_set in self.sets[task] if prompt_set.name not in planned_names]
            shards += self._split_into_shards(f"{task}/{VANILLA}", self.baseline_spec, new_sets, task)
        return shards

    @cached_property
    def _vanilla_shards(self) -> dict[str, list[Shard]]:
        """By set name."""
        shards_by_set = defaultdict(list)
        for shard in self._apply_limit(self._whole_vanilla_shards):
            for shard_slice in shard.slices:
                shards_by_set[shard_slice.prompt_set.name].append(shard)
        return dict(shards_by_set)

    def _get_vanilla_shards(self, sets: Iterable[PromptSet]) -> list[Shard]:
        shards = (shard for prompt_set in sets for shard in self._vanilla_shards.get(prompt_set.name, ()))
        return list({shard.name: shard for shard in shards}.values())

    def get_claim_sets(self, task: str) -> list[PromptSet]:
        return self.get_target_sets(task)[:1]

    def _plan_run(self, task: str, name: str, repeat: int, sets: Sequence[PromptSet]) -> list[Shard]:
        """Return the shards of one repeat. A variant with its base method's settings reuses that method's shards."""
        if name == VANILLA:
            return self._get_vanilla_shards(sets)
        base_name = self.get_base_method(name) or name
        if self.method_configs[name].get_cache_key_fields() == self.method_configs[base_name].get_cache_key_fields():
            name = base_name
        directory = f"{task}/{name}.repeat{repeat}" if repeat else f"{task}/{name}"
        spec = self.build_method_spec(task, name, repeat)
        return self._apply_limit(self._split_into_shards(directory, spec, sets, task))

    def _plan_repeats(self, task: str, name: str, directory: str = SUMMARIES_DIRECTORY) -> list[list[Shard]]:
        sets = self.get_claim_sets(task) if directory == CLAIMS_DIRECTORY else self.sets[task]
        return [self._plan_run(task, name, repeat, sets) for repeat in range(self.get_repeat_count(name))]

    @cached_property
    def runs_by_directory(self) -> dict[str, Runs]:
        """The runs of the config's methods and of each sweep, by the directory of their summaries."""
        runs = {
            SUMMARIES_DIRECTORY: {
                (task, name): self._plan_repeats(task, name)
                for task in self.tasks
                for name in self.get_task_methods(task)
            }
        }
        for directory, sweep in self.sweeps.items():
            runs[directory] = {
                (task, label): self._plan_repeats(task, name, directory)
                for task in sweep.tasks
                for label, name in self.get_task_variants(task, directory).items()
            }
        return runs

    @cached_property
    def runs(self) -> dict[tuple[str, str], list[Shard]]:
        """The shards of the first repeat, by task and method. A vanilla shard appears under every task that uses it."""
        return {key: repeats[0] for key, repeats in self.runs_by_directory[SUMMARIES_DIRECTORY].items()}

    @cached_property
    def shards(self) -> dict[str, Shard]:
        """Every shard of the study and its sweeps, by name."""
        shards = {}
        for runs in self.runs_by_directory.values():
            for repeats in runs.values():
                shards.update({shard.name: shard for run in repeats for shard in run})
        return shards

    def get_summarized_tasks(self, directory: str) -> list[str]:
        """Return the tasks that have a summary in `directory`."""
        return list(dict.fromkeys(task for task, _ in self.runs_by_directory[directory]))

    def get_summarized_runs(self, task: str, directory: str) -> dict[str, list[list[Shard]]]:
        """Return the shards of each repeat, by method label. A sweep's summary includes vanilla as its baseline."""
        runs = self.runs_by_directory[directory]
        task_runs = {label: repeats for (run_task, label), repeats in runs.items() if run_task == task}
        if directory == SUMMARIES_DIRECTORY or VANILLA not in self.config.methods:
            return task_runs
        return {VANILLA: [self.runs[task, VANILLA]], **task_runs}

    def get_baseline_shards(self, name: str) -> list[str]:
        """Return the names of the vanilla shards that have the prompts and seeds of the shard `name`.

        A sensitive shard that is generated has none, because its score job generates them again in memory.
        """
        shard = self.shards[name]
        if shard.is_baseline or (shard.sensitive and self.config.generates_images):
            return []
        candidates = self._get_vanilla_shards(shard_slice.prompt_set for shard_slice in shard.slices)
        return [baseline.name for baseline in _find_overlapping(shard, candidates)]
