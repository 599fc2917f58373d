"""Selects the classifier that labels a task's calibration images, and detects when the study also scores with it."""

from pathlib import Path

from saco.scorers.classifiers import CLIP_CLASSIFIER_MODELS, resolve_classifier_name
from saco.study.config.sections import Task
from saco.study.config.study import Config


def _is_also_scorer(config: Config, task: Task, judge: str) -> bool:
    is_scoring_clip = task.kind != "appearance" and CLIP_CLASSIFIER_MODELS.get(judge) == config.scorers.clip.model
    return judge == task.detector or is_scoring_clip


def select_judge(config: Config, name: str) -> str | Path:
    """Return the name or plug-in file of the classifier for the task `name`: its `judge`, or else the default.

    If the default is the CLIP model that scores the study, and no ground truth scores it too, a larger CLIP is used.
    """
    task = config.tasks[name]
    judge = resolve_classifier_name(task.judge, task.target_concept)
    if task.judge is None and judge == "clip" and _is_also_scorer(config, task, judge) and not config.scorers.truth:
        return "clip-large"
    return Path(judge) if judge.lower().endswith(".py") else judge


def get_independent_metrics(config: Config, name: str) -> list[str] | None:
    """Return the metrics that do not depend on the classifier of the task `name`, to show beside those that do.

    Return None unless a method relies on the classifier that also scores the task.
    """
    task = config.tasks[name]
    recipes = [
        method.recipe.resolve_plugin() for method in config.methods.values() if method.is_enabled_for(name, task)
    ]
    is_judge_used = any(recipe.needs().book == "calibrated" or recipe.needs().labels for recipe in recipes)
    if not (is_judge_used and _is_also_scorer(config, task, str(select_judge(config, name)))):
        return None
    if task.kind == "appearance":
        return ["asr_clip"]
    metrics = []
    if config.scorers.truth:
        metrics.append("left")
    if config.vlm and task.question:
        metrics.append("vlm_acc_t")
    return metrics


def describe_scorers(config: Config, task_name: str | None = None) -> str:
    """Return the names of the scorers of the study, or of its task `task_name`, for captions."""
    tasks = [config.tasks[name] for name in ([task_name] if task_name else config.get_selected_tasks())]
    scorers = config.scorers
    clip = scorers.clip
    names = [f"CLIP {clip.model} ({clip.pretrained})" if clip.pretrained else f"CLIP {clip.model}"]
    names += sorted({f"{Path(task.detector).stem} detector" for task in tasks if task.detector})
    if scorers.fid == "inception":
        names.append("torch-fidelity Inception")
    names += scorers.rater_titles
    if scorers.truth:
        names.append(f"the {scorers.truth} world's ground truth")
    if config.vlm and any(task.question for task in tasks):
        names.append(f"VLM {config.vlm.model}")
    return ", ".join(names)
