# How a job runs. Every other rule inherits from `base_job` or `base_model_job`. Its `stage` parameter names a function,
# which is called with the rule's named inputs, its other parameters, and its outputs as `out`.
#
# At the end of the Snakefile, `reader.register_stage_rules` adds each rule's `version` parameter and `request` input.

import sys

from saco.study.execution import startup, terminal
from saco.study.execution.rule_reader import RuleReader
from saco.study.planning.jobs import VERSIONS

# By rule. The version is part of a job's cache key. A rule whose version is None writes no record.
STAGE_VERSIONS = {
    **dict.fromkeys(["check", "train_mini", "train_wide"], None),
    **dict.fromkeys(["fetch", "reward_env"], 1),
    **dict.fromkeys(["prompt_set", "book_prompts", "photographs"], VERSIONS["prompts"]),
    **dict.fromkeys(["collect", "overlap"], VERSIONS["books"]),
    "calibrate": VERSIONS["calibrate"],
    "erase": VERSIONS["erase"],
    **dict.fromkeys(["generate", "cost"], VERSIONS["generate"]),
    "score": (VERSIONS["generate"], VERSIONS["score"]),
    **dict.fromkeys(["judge", "reference"], VERSIONS["score"]),
    **dict.fromkeys(["summarise", "summary", "vs_paper", "comparisons"], VERSIONS["report"]),
    **dict.fromkeys(["table", "chart", "task_pictures", "index"], VERSIONS["report"]),
    "gallery": (VERSIONS["generate"], VERSIONS["report"]),
}

STAGE_COMMAND = build_stage_command()
reader = RuleReader(workflow, rules, study.results_dir)
hooks = startup.RunHooks(workflow, plan, reader)
progress = terminal.create_progress_filter(workflow, logger)
workflow.register_resource("models", startup.get_concurrent_model_limit(study))
if workflow.is_main_process:
    log_warnings(plan.notices)
    if workflow.output_settings.dryrun:
        terminal.add_image_counts(workflow, logger, shards)


resource_scopes:
    models="local",


rule base_job:
    """Base of the rules that load no model. It is not a target."""
    log:
        LOGS / "base/{name}.log",
    conda:
        "../envs/saco.yaml"
    params:
        loads_models=False,
    shell:
        STAGE_COMMAND


use rule base_job as base_model_job with:
    """Base of the rules that load a model. It is not a target."""
    threads: study.threads
    resources:
        **get_model_job_resources(),
    params:
        loads_models=True,


onstart:
    if workflow.local_exec:
        # The rate limiter is meant for clusters. It adds a timer per finished job, and soon uses a fifth of a core.
        workflow.scheduler.job_rate_limiter = None
    try:
        log_warnings(hooks.start_run(keep_workers=workflow.local_exec and not USES_CONDA))
    except SacoError as error:
        raise WorkflowError(str(error)) from None
    if progress:
        progress.start({job.jobid: "models" in job.resources.keys() for job in workflow.dag.needrun_jobs()})


onsuccess:
    log_warnings(hooks.finish_run())
    if progress:
        table = TABLES / ("metrics.csv" if "metrics" in tables else "leaderboard.csv")
        is_built = any(str(table) in job.output for job in workflow.dag.jobs) and table.exists()
        print(terminal.format_final_summary(plan.report_directory, table if is_built else None), file=sys.stderr)


onerror:
    log_warnings(hooks.finish_run())
