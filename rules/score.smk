use rule base_job as reward_env with:
    """Create a rater's virtual environment. ImageReward needs older packages than SaCo."""
    output:
        study.results_dir / "envs" / "{environment}" / "ready",
    log:
        LOGS / "reward_env/{environment}.log",
    wildcard_constraints:
        environment=build_constraint(environments),
    params:
        stage="saco.study.stages.environment:create_environment",
        pins=lambda w: environments[w.environment],


use rule base_model_job as score with:
    """Compute the raw scores of each image of one shard."""
    input:
        upstream=get_shard_inputs,
        tokens=lambda w: list_token_maps([w.shard]),
        vanilla_tokens=get_baseline_token_maps,
        vanilla_scores=lambda w: [plan.get_scores_path(name) for name in plan.get_baseline_shards(w.shard)],
        environments=lambda w: plan.get_environment_markers(
            shard_slice.prompt_set for shard_slice in shards[w.shard].slices
        ),
    output:
        plan.get_scores_path("{shard}"),
    log:
        LOGS / "score/{shard}.log",
    params:
        stage="saco.study.stages.score:score",
        seed=lambda w: shards[w.shard].seed,
        backbone=study.backbone,
        shard=lambda w: shards[w.shard],
        scorers=study.scorers,
        rivals=lambda w: plan.get_distractor_classes(w.shard),
        vanilla=plan.baseline_spec if "vanilla" in study.methods else None,


use rule base_model_job as judge with:
    """Ask the VLM the task's question about each image."""
    input:
        upstream=lambda w: [path for shard in get_vlm_shards(w) for path in shard.files],
        tokens=lambda w: list_token_maps(shard.name for shard in get_vlm_shards(w)),
    output:
        plan.get_answers_path("{task}", "{method}"),
    log:
        LOGS / "judge/{task}/{method}.log",
    params:
        stage="saco.study.stages.judge:judge_images",
        backbone=study.backbone,
        prompt_sets=lambda w: plan.get_vlm_sets(w.task),
        question=get_task_setting("question"),
        vlm=study.vlm,
        shards=get_vlm_shards,
        cache=plan.cache,


use rule base_model_job as reference with:
    """Compute the features of the reference images, for FID."""
    input:
        listing=lambda w: plan.get_photograph_listings(w.prompt_set),
    output:
        plan.get_reference_path("{prompt_set}"),
    log:
        LOGS / "reference/{prompt_set}.log",
    params:
        stage="saco.study.stages.reference:compute_reference_features",
        prompt_set=lambda w: plan.all_sets[w.prompt_set],
        folder=lambda w: str(plan.get_photographs_directory(w.prompt_set)),
        scorers=study.scorers,
        device=study.backbone.device,


use rule base_model_job as cost with:
    """Measure each method's FLOPs and time per image."""
    input:
        upstream=lambda w: plan.build_cost_job().files,
    output:
        plan.cost_path,
    log:
        REPORT_LOGS / "cost.log",
    priority: -1
    params:
        stage="saco.study.stages.cost:measure_cost",
        backbone=study.backbone,
        job=lambda w: plan.build_cost_job(),
