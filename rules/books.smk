use rule base_model_job as collect with:
    """Collect a concept's tokens (the paper's Algorithm 1), for the study, a repeat or an ablation."""
    input:
        pairs=plan.get_pairs_path("{task}"),
    output:
        # collected/church, repeats/1/collected/church or ablations/church/share-0.1
        ROOT / "{variant}{task}{share}.safetensors",
    log:
        LOGS / "collect/{variant}{task}{share}.log",
    wildcard_constraints:
        variant=f"{REPEAT_PREFIX}collected/|ablations/",
        share="(?:/share-[^/]+)?",
    params:
        stage="saco.study.stages.books:collect_book",
        backbone=study.backbone,
        concept=get_task_setting("concept"),
        images=get_task_setting("book_images"),
        collection=get_collection,
        editing=get_task_setting("editing"),
        acceptance=get_acceptance,
        repeat=get_repeat,


use rule base_model_job as calibrate with:
    """Add Rewind's gate to a book, and select SaCo's settings for the false-positive budget."""
    input:
        book=ROOT / "{variant}collected/{task}.safetensors",
        pairs=plan.get_pairs_path("{task}"),
    output:
        ROOT / "{variant}books/{task}.safetensors",
    log:
        LOGS / "calibrate/{variant}{task}.log",
    wildcard_constraints:
        variant=REPEAT_PREFIX,
    params:
        stage="saco.study.stages.books:calibrate_book",
        backbone=study.backbone,
        everyday=plan.get_background_prompt_paths(),
        concept=get_task_setting("target_concept"),
        judge=lambda w: select_judge(study, w.task),
        calibration=get_calibration,


use rule base_model_job as overlap with:
    """Compare the selected token positions with the ground-truth masks."""
    input:
        pairs=plan.get_pairs_path("{task}"),
    output:
        ROOT / "overlap" / "{task}.csv",
    log:
        LOGS / "overlap/{task}.log",
    params:
        stage="saco.study.stages.overlap:measure_overlap",
        backbone=study.backbone,
        truth=study.scorers.truth,
        task=lambda w: w.task,
        concept=get_task_setting("concept"),
        collection=get_task_setting("collection"),
