use rule base_model_job as erase with:
    """Train a method's weights, such as EVAR's, for the study or a repeat."""
    output:
        ROOT / "{variant}{type}/{task}/{method}.safetensors",
    log:
        LOGS / "erase/{variant}{type}/{task}/{method}.log",
    wildcard_constraints:
        variant=REPEAT_PREFIX,
        type=build_constraint({plan.method_configs[method].type for _, method in plan.get_trained_methods()}),
    params:
        stage="saco.study.stages.books:train_weights",
        seed=lambda w: study.tasks[w.task].evar.seed + get_repeat(w),
        backbone=study.backbone,
        method=lambda w: plan.method_configs[w.method],
        subject=lambda w: plan.build_subject_spec(w.task),
        training=lambda w: plan.get_training_settings(w.task, w.method, get_repeat(w)),
        everyday=plan.get_background_prompt_paths(),
