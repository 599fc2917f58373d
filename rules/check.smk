from saco.study.execution.rule_reader import CHECK_FILE


use rule base_model_job as check with:
    """Test the GPU, the weights, the scorers and the VLM before any other job loads a model."""
    input:
        environments=get_checked_environments,
    output:
        temp(CHECK_FILE),
    log:
        LOGS / "check/{run}.log",
    params:
        stage="saco.study.stages.check:run_checks",
        needs=lambda w: plan.build_requirements(reader.required_files),
        cache=plan.cache,
