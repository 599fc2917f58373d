# The validated config, the study's plan, and the functions that the rules use to look up inputs and parameters.

import re
import shlex
import sys
from dataclasses import replace
from functools import cache

from snakemake.settings.types import DeploymentMethod

from saco.core.errors import SacoError
from saco.core.plugins import describe_error, locate_plugin_error
from saco.launch import SNAKEFILE, WORKFLOW
from saco.study.config.layers import resolve_workflow_config
from saco.study.config.study import validate_config
from saco.study.execution.startup import configure_workflow
from saco.study.execution.targets import check_report_targets
from saco.study.planning.figures import plan_galleries
from saco.study.planning.label_sources import select_judge
from saco.study.planning.page import plan_page
from saco.study.planning.paths import SUMMARY_DIRECTORIES
from saco.study.planning.plan import Plan
from saco.study.planning.tables import plan_charts, plan_tables

try:
    configure_workflow(workflow)
    config_files = list(map(Path, workflow.overwrite_configfiles))
    study = validate_config(resolve_workflow_config(config, config_files, workflow.config_settings.config))
    plan = Plan(study)
    tables = plan_tables(plan)
    galleries = plan_galleries(plan)
    charts = plan_charts(plan, tables)
    shards = plan.shards
    data_tables = ["summary", "comparisons", "vs_paper"] if study.generates_images else ["summary", "comparisons"]
    if workflow.is_main_process and Path(workflow.main_snakefile).resolve() == SNAKEFILE.resolve():
        check_report_targets(sys.argv[1:], plan.report_directory, [*tables, *data_tables], [*galleries, *charts])
except Exception as error:
    if not (isinstance(error, SacoError) or locate_plugin_error(error)):
        raise
    raise WorkflowError(describe_error(error)) from None

ROOT = plan.root
LOGS = ROOT / "logs"
REPORT_LOGS = plan.report_root / "logs"
TABLES = plan.report_directory / "tables"
FIGURES = plan.report_directory / "figures"
SUMMARIES = [plan.get_summary_path(task) for task in plan.tasks]
BACKBONE_NOTE = f"Backbone: {plan.backbone}."
USES_CONDA = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
REPEAT_PREFIX = r"(?:repeats/[1-9]\d*/)?"  # of a book's or weights' path; it is empty for repeat 0

page = plan_page(plan, tables, charts, galleries)
get_summary_job = cache(plan.build_summary_job)
downloads = {
    prompt_set.spec.data_source.download: prompt_set.spec.source
    for prompt_set in plan.all_sets.values()
    if plan.get_download_paths(prompt_set)
}
environments = {rater.pins.stem: rater.pins for rater in study.scorers.raters.values() if rater.pins}


def build_constraint(names):
    """Return a wildcard constraint that matches only `names`."""
    return "|".join(map(re.escape, names)) or "(?!)"


def get_task_setting(setting):
    """Return a parameter function that reads the attribute `setting` of the job's task."""
    return lambda wildcards: getattr(study.tasks[wildcards.task], setting)


def get_repeat(wildcards):
    match = re.match(r"repeats/(\d+)/", wildcards.variant)
    return int(match[1]) if match else 0


def get_collection(wildcards):
    collection = study.tasks[wildcards.task].collection
    _, _, ablated_share = wildcards.share.partition("share-")
    return replace(collection, share=float(ablated_share or collection.share))


def get_acceptance(wildcards):
    task = study.tasks[wildcards.task]
    return None if task.accept_above is None else (task.detector, task.accept_above)


def get_calibration(wildcards):
    calibration = study.tasks[wildcards.task].calibration
    return replace(calibration, seed=calibration.seed + get_repeat(wildcards))


def get_checked_environments(wildcards):
    markers = plan.get_environment_markers(plan.all_sets.values())
    if not workflow.is_main_process:  # a cluster job does not know the run's targets
        return [path for path in markers if path.exists()]
    return [path for path in markers if reader.required_files is None or path in reader.required_files]


def get_shard_inputs(wildcards):
    return shards[wildcards.shard].files


def list_token_maps(shard_names):
    return [plan.get_tokens_path(name) for name in shard_names if shards[name].has_token_maps]


def get_baseline_token_maps(wildcards):
    return list_token_maps(plan.get_baseline_shards(wildcards.shard))


def get_vlm_shards(wildcards):
    set_names = set(plan.get_vlm_sets(wildcards.task))
    return [shard for shard in plan.runs[wildcards.task, wildcards.method] if set_names.intersection(shard.set_names)]


def get_sweep_files(wildcards):
    if "sweep" not in tables:
        raise WorkflowError("The config has no sweep. Add one, such as sweep: {saco: {radius: [3, 5, 7]}}")
    return [TABLES / "sweep.csv", FIGURES / "sweep.pdf"]


def build_stage_command():
    interpreter = "python" if USES_CONDA else sys.executable
    command = shlex.join([interpreter, str(WORKFLOW / "workflow_scripts" / "stage.py")])
    escaped_command = command.replace("{", "{{").replace("}", "}}")
    return " ".join([escaped_command, "{input.request[0]:q} {log:q} {threads} {params.loads_models}"])


def get_model_job_resources():
    settings = study.model_job
    resources = {
        "models": 1,
        "mem_mb": lambda wildcards, attempt: settings.mem_mb * attempt,
        "runtime": lambda wildcards, attempt: settings.minutes * attempt,
    }
    if settings.gpu and study.backbone.device != "cpu":
        resources["gpu"] = 1
        if settings.gpu_model:
            resources["gpu_model"] = settings.gpu_model
    if settings.partition:
        resources["slurm_partition"] = settings.partition
    if settings.constraint:
        resources["constraint"] = settings.constraint
    return resources


def log_warnings(messages):
    for message in messages:
        logger.warning(f"saco: {message}")


wildcard_constraints:
    task=build_constraint(study.tasks),
    method=build_constraint(plan.method_configs),
    prompt_set=build_constraint(plan.all_sets),
    shard=r"[^/]+/[^/]+/[^/]+",
