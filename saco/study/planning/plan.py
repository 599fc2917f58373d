"""The plan of a study: every input and parameter that the workflow's rules look up."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from saco.core.errors import SacoError, SafetyError
from saco.engine.model_files import find_model_directory, list_local_files
from saco.prompts.background import PROMPTS_FILE
from saco.prompts.endpoint import Endpoint
from saco.safety.screen import check_concept, check_steering_target, validate_prompt
from saco.study.config.cache_keys import find_paths
from saco.study.config.sections import VANILLA
from saco.study.config.study import Config
from saco.study.planning.jobs import BookPrompts, CostJob, Requirements, RunFiles, Shard, SummaryJob, TrainingJob
from saco.study.planning.label_sources import describe_scorers, select_judge
from saco.study.planning.paths import (
    BENIGN_DIRECTORY,
    CLAIMS_DIRECTORY,
    HARMFUL_DIRECTORY,
    PARTIAL_DIRECTORIES,
    SUMMARIES_DIRECTORY,
    VLM_DIRECTORY,
)
from saco.study.planning.prompt_sets import PromptSet, is_sensitive_task
from saco.study.planning.sharding import ShardPlan


class Plan(ShardPlan):
    """Creating a plan raises `SacoError` if a task has an unsafe text or a method with invalid settings."""

    def __init__(self, config: Config) -> None:
        if config.backbone.source:
            list_local_files(config.backbone.source)  # raises if a model directory lacks a file
        super().__init__(config)
        for name in config.tasks:
            try:
                self._validate_task(name)
            except SacoError as error:
                raise type(error)(f"tasks.{name}: {error}") from None

    def _validate_task(self, name: str) -> None:
        task = self.config.tasks[name]
        is_sensitive = is_sensitive_task(task)
        for text in task.target_concept.names:
            check_concept(text, is_sensitive)
        for text in task.target_concept.replacement_prompts:
            check_steering_target(text, is_sensitive)
        select_judge(self.config, name)  # raises if the task's judge is invalid
        for text in filter(None, (task.concept, *task.also, task.twin, task.subject, task.evar.erase_from)):
            validate_prompt(text, is_sensitive)
        collected, calibrated = task.collection.scales, task.calibration.scales
        if calibrated and not collected[0] <= calibrated[0] <= calibrated[1] <= collected[1]:
            raise SacoError(
                f"calibration.scales must lie within collection.scales {list(collected)}, got {list(calibrated)}."
            )
        for method in self.get_configured_methods(name):
            self.build_method_spec(name, method)
        for method in self.get_vlm_methods(name):
            if self.config.methods[method].image_directory and self.config.vlm and not self.config.vlm.is_local:
                raise SafetyError(
                    f"Refused: the images of {method} are files, which never go to a remote service. "
                    "Use a VLM without a url or on a loopback address, or remove the method from vlm_methods."
                )

    # Input files. A list that is empty or has one path is an optional input of a rule.

    def get_photographs_directory(self, prompt_set: str) -> Path:
        dataset = self.all_sets[prompt_set].spec
        return dataset.pictures or self.config.results_dir / "data" / str(dataset.data_source.photograph_directory)

    def get_photograph_listings(self, prompt_set: str) -> list[Path]:
        """Return the file that lists the set's photographs, if it has any."""
        if self.all_sets[prompt_set].spec.data_source.photograph_directory is None:
            return []
        return [self.root / "photographs" / f"{prompt_set}.json"]

    def get_download_paths(self, prompt_set: PromptSet) -> list[Path]:
        """Return the file that the workflow downloads for the set, if any."""
        file_name = prompt_set.spec.data_source.download
        return [self.config.results_dir / "data" / file_name] if file_name and prompt_set.spec.path is None else []

    def get_data_paths(self, prompt_set: PromptSet) -> list[Path]:
        """Return the file that the set is read from, if any."""
        if prompt_set.spec.data_source.lists_images:  # the job records the files that it reads
            return []
        return [prompt_set.spec.path] if prompt_set.spec.path else self.get_download_paths(prompt_set)

    def get_background_prompt_paths(self) -> list[Path]:
        """Return the file of background prompts in the model's directory, if there is one."""
        directory = find_model_directory(source) if (source := self.config.backbone.source) else None
        return [directory / PROMPTS_FILE] if directory and (directory / PROMPTS_FILE).exists() else []

    def get_external_prompt_paths(self, task: str) -> list[Path]:
        """Return the prompt files that a book's dual prompts must not repeat. Generated sets are split by hash."""
        return [
            self.get_prompts_path(prompt_set.name)
            for prompt_set in self.get_target_sets(task)
            if prompt_set.spec.data_source.reads_prompt_file and prompt_set.detector
        ]

    def get_environment_markers(self, sets: Iterable[PromptSet]) -> list[Path]:
        """Return the marker file of each separate environment that a rater of one of `sets` runs in."""
        roles = {prompt_set.role for prompt_set in sets if not prompt_set.sensitive}
        return [
            self.get_environment_marker(rater.pins)
            for rater in self.config.scorers.raters.values()
            if roles.intersection(rater.resolve_plugin().roles) and rater.pins
        ]

    def list_external_files(self) -> list[Path]:
        """Return the user's files that the config names and the study reads."""
        config = self.config
        models = [
            config.backbone,
            self.get_background_prompt_paths(),
            config.scorers,
            self.get_used_endpoints(),
            self.get_labelling_judges(),
        ]
        data_paths = [self.get_data_paths(prompt_set) for prompt_set in self.all_sets.values() if prompt_set.spec.path]
        methods = [config.methods[name] for task in self.tasks for name in self.get_task_methods(task)]
        components = [config.methods[name] for method in methods for name in method.of]
        return find_paths([*models, *data_paths, *methods, *components])

    # Endpoints.

    def get_set_llm(self, prompt_set: str) -> Endpoint | None:
        return self.config.llm if self.all_sets[prompt_set].spec.data_source.requires_llm else None

    def get_book_llm(self, task: str) -> Endpoint | None:
        return self.config.llm if self.config.tasks[task].pairs.source == "llm" else None

    def get_vlm_sets(self, task: str) -> list[str]:
        """Return the names of the sets whose images are sent to the VLM. Sensitive images never are."""
        if self.config.vlm is None or self.config.tasks[task].question is None:
            return []
        return [prompt_set.name for prompt_set in self.get_target_sets(task) if not prompt_set.sensitive]

    def get_vlm_methods(self, task: str) -> list[str]:
        if not self.get_vlm_sets(task):
            return []
        return [method for method in self.get_task_methods(task) if method in self.config.vlm_methods]

    def _get_used_vlm(self) -> Endpoint | None:
        return self.config.vlm if any(map(self.get_vlm_methods, self.tasks)) else None

    def get_used_endpoints(self) -> list[Endpoint]:
        """Return the LLM and VLM endpoints that the study will call."""
        uses_llm = any(map(self.get_set_llm, self.all_sets)) or any(map(self.get_book_llm, self.tasks))
        llm = self.config.llm if uses_llm else None
        return [endpoint for endpoint in (llm, self._get_used_vlm()) if endpoint]

    # Job parameters.

    def build_requirements(self, files: Collection[Path] | None = None) -> Requirements:
        """Return what the jobs that write `files` need. None stands for the whole study."""
        config = self.config

        def is_required(paths: Iterable[Path]) -> bool:
            return files is None or any(path in files for path in paths)

        tasks = {name: config.tasks[name] for name in self.tasks}
        last_scales = {f"tasks.{name}.collection": task.collection.last_scale for name, task in tasks.items()}
        training_jobs = {}
        for task, name in self.get_trained_methods():
            settings = self.get_training_settings(task, name)
            last_scales[f"tasks.{task}.evar"] = settings.last_scale or 1
            if is_required([self.get_weights_path(task, self.method_configs[name].type, name)]):
                training_jobs[f"{name} for {task}"] = TrainingJob(method=self.method_configs[name], training=settings)
        detectors = [task.detector for task in tasks.values()]
        detectors += [recipe.needs().judge for recipe in self.recipes.values()]
        benign_scores = (
            self.get_scores_path(shard.name)
            for shard in self.shards.values()
            if any(shard_slice.prompt_set.role == "benign" for shard_slice in shard.slices)
        )
        answers = (self.get_answers_path(task, name) for task in tasks for name in self.get_vlm_methods(task))
        return Requirements(
            backbone=config.backbone,
            scorers=config.scorers,
            uses_fid=config.scorers.fid is not None and is_required(benign_scores),
            detectors=sorted(set(filter(None, detectors))),
            judges=self.get_labelling_judges(),
            last_scales=last_scales,
            training=training_jobs,
            vlm=self._get_used_vlm() if is_required(answers) else None,
        )

    def build_book_prompts_job(self, name: str) -> BookPrompts:
        task = self.config.tasks[name]
        is_appearance = task.kind == "appearance"
        return BookPrompts(
            kind=task.kind,
            concept=task.concept,
            sensitive=is_sensitive_task(task),
            twin=None if is_appearance else task.twin,
            subject=task.subject if is_appearance else None,
            pairs=task.pairs if is_appearance else None,
        )

    def _get_class_names(self, prompt_set: PromptSet) -> set[str]:
        source = prompt_set.spec.data_source
        if source.uses_look_alikes:
            tasks = [task for task in self.config.tasks.values() if task.look_alikes]
            return {name for task in tasks for name in (task.concept, *task.look_alikes)}
        if source.per_object or prompt_set.classes is not None:
            datasets = [prompt_set.dataset]
        else:
            task_name = prompt_set.name.split(".")[1]  # the set's name is <dataset>.<task>
            datasets = self.config.tasks[task_name].datasets
        return {name for dataset in datasets for name in self.config.datasets[dataset].names}

    def get_distractor_classes(self, shard: str) -> dict[str, list[str]]:
        """Return, by set, the classes that top-1 accuracy chooses among, besides those in the set's own file."""
        classes_by_set = {}
        for shard_slice in self.shards[shard].slices:
            if shard_slice.prompt_set.shows_objects:
                classes_by_set[shard_slice.prompt_set.name] = sorted(self._get_class_names(shard_slice.prompt_set))
        return classes_by_set

    def _get_fid_sets(self, task: str, sets: Iterable[PromptSet]) -> list[PromptSet]:
        """The paper reports FID only on appearance tasks. The benign images of a directory have it under any task."""
        if self.config.scorers.fid is None:
            return []
        is_appearance = self.config.tasks[task].kind == "appearance"
        return [
            prompt_set
            for prompt_set in sets
            if (is_appearance and prompt_set.spec.data_source.has_reference_images)
            or (prompt_set.spec.data_source.lists_images and prompt_set.role == "benign" and not prompt_set.sensitive)
        ]

    def _get_summarized_sets(self, task: str, directory: str) -> list[PromptSet]:
        if directory == CLAIMS_DIRECTORY:
            return self.get_claim_sets(task)
        role = {HARMFUL_DIRECTORY: "harmful", VLM_DIRECTORY: "harmful", BENIGN_DIRECTORY: "benign"}.get(directory)
        return [prompt_set for prompt_set in self.sets[task] if role in (None, prompt_set.spec.role)]

    def _build_run_files(self, label: str, repeats: list[list[Shard]], answers: Path | None) -> RunFiles:
        token_paths = [self.get_tokens_path(shard.name) for shard in repeats[0] if shard.has_token_maps]
        images = self.config.methods[label].image_directory if label in self.config.methods else None
        return RunFiles(
            scores=[[self.get_scores_path(shard.name) for shard in run] for run in repeats],
            tokens=[os.path.relpath(path, self.report_root) for path in token_paths],
            answers=answers,
            directory=str(images.directory.absolute()) if images else None,
        )

    def build_summary_job(self, task: str, directory: str) -> SummaryJob:
        sets = self._get_summarized_sets(task, directory)
        set_names = {prompt_set.name for prompt_set in sets}
        vlm_methods = self.get_vlm_methods(task) if directory in (SUMMARIES_DIRECTORY, VLM_DIRECTORY) else []
        run_directory = SUMMARIES_DIRECTORY if directory in PARTIAL_DIRECTORIES else directory
        runs = {}
        for label, repeats in self.get_summarized_runs(task, run_directory).items():
            if directory == VLM_DIRECTORY and label not in (VANILLA, *self.config.vlm_methods):
                continue
            repeats = [[shard for shard in run if not set_names.isdisjoint(shard.set_names)] for run in repeats]
            answers = self.get_answers_path(task, label) if label in vlm_methods else None
            runs[label] = self._build_run_files(label, repeats, answers)
        references, baseline_fid_sets = {}, []
        for prompt_set in self._get_fid_sets(task, sets):
            if prompt_set.spec.data_source.has_reference_images or prompt_set.spec.pictures:
                references[prompt_set.name] = self.get_reference_path(prompt_set.name)
            elif VANILLA in runs:
                baseline_fid_sets.append(prompt_set.name)
        return SummaryJob(
            backbone=self.backbone,
            drawn_by={"source": self.config.backbone.source, "precision": self.config.backbone.precision},
            task=task,
            concepts=self.get_concept_names(task),
            sets=sets,
            limit=self.config.subset.limit,
            prompts=[self.get_prompts_path(prompt_set.name) for prompt_set in sets],
            runs=runs,
            references=references,
            baseline_fid_sets=baseline_fid_sets,
            scorers=self.config.scorers,
            scorer_names=describe_scorers(self.config, task),
            thresholds=self.config.thresholds,
        )

    def get_benign_set(self, task: str) -> PromptSet | None:
        """Return the task's first set whose role is benign."""
        return next((prompt_set for prompt_set in self.sets[task] if prompt_set.spec.role == "benign"), None)

    def build_cost_job(self) -> CostJob:
        """Return the job that measures each method's cost, on the task with the most methods."""
        task = max(self.get_featured_tasks(), key=lambda name: len(self.get_task_methods(name)))
        sets_by_role = {"harmful": self.get_target_sets(task)[0]}
        if benign_set := self.get_benign_set(task):
            sets_by_role["benign"] = benign_set
        return CostJob(
            task=task,
            methods={name: self.build_method_spec(task, name) for name in self.get_generating_methods(task)},
            prompts={
                role: (self.get_prompts_path(prompt_set.name), prompt_set.sensitive)
                for role, prompt_set in sets_by_role.items()
            },
        )
