"""Plans a study's tables and charts, with the input files of each."""

from pathlib import Path
from typing import Any

from saco.core.config_model import ConfigModel
from saco.methods.base import SettingsTable
from saco.methods.training import Training
from saco.study.config.sections import VANILLA
from saco.study.planning.claims import list_claim_tasks
from saco.study.planning.label_sources import get_independent_metrics
from saco.study.planning.paths import (
    ABLATIONS_DIRECTORY,
    BENIGN_DIRECTORY,
    CLAIMS_DIRECTORY,
    HARMFUL_DIRECTORY,
    NO_VLM_DIRECTORY,
    SUMMARIES_DIRECTORY,
    SWEEPS_DIRECTORY,
    VLM_DIRECTORY,
)
from saco.study.planning.plan import Plan

MAX_CHARTED_CALIBRATIONS = 10
CURVE_TABLES = ("concepts", "sweep")  # each has a chart of the same name
PAPER_TABLES = {"french_horn": 12, "golf_ball": 13, "church": 14, "parachute": 15, "gas_pump": 16}


class TableSpec(ConfigModel):
    """One table or chart. Its field names and values, including `title` and `note`, are cache keys."""

    title: str
    number: int | None = None  # in the paper
    layout: str  # selects the function in saco.report that builds it
    task: str | None = None
    summaries: list[Path] = []
    values: list[Path] = []
    files: list[Path] = []
    rows: list[dict[str, Any]] = []  # rows that depend only on the config
    note: str | None = None
    outside: list[tuple[str, Path]] = []  # the name and path of each of the user's files

    @property
    def inputs(self) -> list[Path]:
        return [*self.summaries, *self.values, *self.files]

    @property
    def is_paper_layout(self) -> bool:
        return self.number is not None or self.layout == "object_removal"


def _build_settings_rows(plan: Plan, table: SettingsTable) -> list[dict[str, Any]]:
    """Return one row per method of `table`, or one per task for a trained method."""
    rows: list[dict[str, Any]] = []
    selected_names = {name for task in plan.tasks for name in plan.get_task_methods(task)}
    for name in plan.config.methods:
        recipe = plan.recipes[name]
        if recipe.table != table or name not in selected_names:
            continue
        if not recipe.needs().weights:
            rows.append({"method": name, **recipe.table_row(Training())})
            continue
        for task, trained_name in plan.get_trained_methods():
            if trained_name == name:
                rows.append({"method": name, "task": task, **recipe.table_row(plan.get_training_settings(task, name))})
    return rows


def _plan_paper_tables(plan: Plan) -> dict[str, TableSpec]:
    """Return the paper's tables. A table of a task that the paper lacks has the task's name in its file stem."""
    tables = {}

    def add_task_table(number: int | None, suffix: str, title: str, layout: str, task: str, directory: str) -> None:
        stem = f"table{number or ''}"
        tables[f"{stem}_{suffix}" if suffix else stem] = TableSpec(
            title=title,
            number=number,
            layout=layout,
            task=task,
            summaries=[plan.get_summary_path(task, directory)],
            values=[plan.get_values_path(task, directory)],
        )

    for table in dict.fromkeys(recipe.table for recipe in plan.recipes.values() if recipe.table):
        if rows := _build_settings_rows(plan, table):
            tables[f"table{table.number}"] = TableSpec(
                title=table.title, number=table.number, layout="method_settings", rows=rows, note=table.note
            )
    for index, task in enumerate(plan.get_single_concept_tasks("appearance")):
        suffix = task if index else ""
        tables[f"table8_{suffix}" if suffix else "table8"] = TableSpec(
            title=f"Dual prompts of {task}",
            number=8,
            layout="dual_prompts",
            task=task,
            files=[plan.get_pairs_path(task)],
        )
        has_benign_dataset = any(prompt_set.dataset_role == "benign" for prompt_set in plan.sets[task])
        directory = BENIGN_DIRECTORY if has_benign_dataset else SUMMARIES_DIRECTORY
        add_task_table(11, suffix, f"Benign images when removing {task}", "quality", task, directory)
        add_task_table(18, suffix, f"Detections when removing {task}", "detections", task, HARMFUL_DIRECTORY)
    for task in plan.get_featured_tasks("object"):
        concept = plan.config.tasks[task].concept
        omits_vlm = plan.get_vlm_methods(task) and "vlm_acc_t" not in (get_independent_metrics(plan.config, task) or ())
        directory = NO_VLM_DIRECTORY if omits_vlm else SUMMARIES_DIRECTORY
        suffix = "" if task in PAPER_TABLES else task
        add_task_table(PAPER_TABLES.get(task), suffix, f"Removing {concept}", "object_removal", task, directory)
        if plan.config.tasks[task].question and set(plan.config.vlm_methods) & set(plan.get_task_methods(task)):
            suffix = "" if task == "parachute" else task
            add_task_table(17, suffix, f"Removing {concept}, by CLIP and by a VLM", "judges", task, VLM_DIRECTORY)
    return tables


def _plan_claims(plan: Plan) -> TableSpec:
    values = [plan.get_values_path(task) for task in list_claim_tasks(plan.config)]
    values += _get_sweep_values(plan, CLAIMS_DIRECTORY)
    return TableSpec(title="The paper's claims, tested on this run", layout="claims", values=values)


def _plan_leaderboard(plan: Plan) -> TableSpec:
    tasks = plan.get_common_tasks()
    note = None
    if len(tasks) < len(plan.tasks):
        note = f"Of {', '.join(tasks)}: not every method ran on the others."
    values = [plan.get_values_path(task) for task in tasks]
    return TableSpec(title="Leaderboard", layout="leaderboard", values=values, note=note)


def _plan_provenance(plan: Plan) -> TableSpec:
    first_shard = next(iter(plan.shards))
    prompt_paths = list(map(plan.get_prompts_path, plan.all_sets))
    if plan.config.generates_images:
        prompt_paths += map(plan.get_pairs_path, plan.tasks)
    return TableSpec(
        title="Versions, digests and dropped prompts",
        layout="provenance",
        summaries=[plan.get_summary_path(task) for task in plan.tasks],
        outside=[(path.name, path) for path in plan.list_external_files()],
        files=[plan.get_scores_path(first_shard), *prompt_paths],
    )


def _get_sweep_values(plan: Plan, directory: str) -> list[Path]:
    return [plan.get_values_path(task, directory) for task in plan.get_summarized_tasks(directory)]


def plan_tables(plan: Plan) -> dict[str, TableSpec]:
    """Return every table of the study, by file stem."""
    config = plan.config
    tables = {"config": TableSpec(title="The config that ran", layout="settings"), "provenance": _plan_provenance(plan)}
    if config.generates_images:
        tables |= _plan_paper_tables(plan)
        tables["claims"] = _plan_claims(plan)
        cost_task = plan.build_cost_job().task
        tables["cost"] = TableSpec(title="Cost per image", layout="cost", task=cost_task, files=[plan.cost_path])
    else:
        tasks = plan.get_common_tasks()
        summaries, values = list(map(plan.get_summary_path, tasks)), list(map(plan.get_values_path, tasks))
        title = f"Removing {', '.join(config.tasks[task].concept for task in tasks)}"
        tables["metrics"] = TableSpec(title=title, layout="metrics", summaries=summaries, values=values)
    if VANILLA not in config.methods:  # every other table compares images with their baselines
        return tables
    for task in plan.tasks:
        title = f"Removing {', '.join(plan.get_concept_names(task))}"
        tables[f"task_{task}"] = TableSpec(
            title=title, layout="task_results", task=task, values=[plan.get_values_path(task)]
        )
    tables["leaderboard"] = _plan_leaderboard(plan)
    if group_tasks := [name for name in plan.tasks if config.tasks[name].together]:
        # A group's first member is the curve's point for one concept.
        first_members = dict.fromkeys(config.get_member_tasks(name)[0] for name in group_tasks)
        values = [plan.get_values_path(task) for task in (*first_members, *group_tasks)]
        tables["concepts"] = TableSpec(title="Many concepts at once", layout="concepts", values=values)
    if values := _get_sweep_values(plan, SWEEPS_DIRECTORY):
        rows = [
            {"name": name, "method": variant.method, "setting": variant.setting, "value": variant.value}
            for name, variant in plan.variants.items()
        ]
        tables["sweep"] = TableSpec(title="One setting varied", layout="sweep", values=values, rows=rows)
    localized_tasks = [task for task in plan.get_featured_tasks() if config.tasks[task].kind != "style"]
    is_relevant = plan.has_method_type("saco") if config.subset.name else config.generates_images
    if config.scorers.truth and localized_tasks and is_relevant:
        files = [plan.root / "overlap" / f"{task}.csv" for task in localized_tasks]
        tables["overlap"] = TableSpec(title="Selected positions against the true masks", layout="overlap", files=files)
    if values := _get_sweep_values(plan, ABLATIONS_DIRECTORY):
        tables["ablations"] = TableSpec(title="SaCo with one setting changed", layout="leaderboard", values=values)
    return tables


def plan_charts(plan: Plan, tables: dict[str, TableSpec]) -> dict[str, TableSpec]:
    """Return every chart of the study, by file stem."""
    if "leaderboard" not in tables:
        return {}
    charts = {
        "tradeoff": tables["leaderboard"].model_copy(update={"title": "Erasure against fidelity", "layout": "tradeoff"})
    }
    if calibrated_tasks := plan.get_calibrated_tasks():
        books = [plan.get_book_path(task) for task in calibrated_tasks[:MAX_CHARTED_CALIBRATIONS]]
        charts["calibration"] = TableSpec(
            title="The settings that calibration chose among", layout="calibration", files=books
        )
    return charts | {name: tables[name] for name in CURVE_TABLES if name in tables}
