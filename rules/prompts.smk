use rule base_job as fetch with:
    """Download a data set's prompt file."""
    output:
        study.results_dir / "data" / "{file}",
    log:
        LOGS / "fetch/{file}.log",
    wildcard_constraints:
        file=build_constraint(downloads),
    params:
        stage="saco.study.stages.prompts:fetch_dataset",
        source=lambda w: downloads[w.file],


use rule base_job as prompt_set with:
    """Write the screened prompts and seeds of one evaluation set."""
    input:
        upstream=lambda w: plan.get_download_paths(plan.all_sets[w.prompt_set]),
    output:
        plan.get_prompts_path("{prompt_set}"),
    log:
        LOGS / "prompt_set/{prompt_set}.log",
    params:
        stage="saco.study.stages.prompts:make_set",
        prompt_set=lambda w: plan.all_sets[w.prompt_set],
        data=lambda w: plan.get_data_paths(plan.all_sets[w.prompt_set]),
        llm=lambda w: plan.get_set_llm(w.prompt_set),
        cache=plan.cache,


use rule base_job as book_prompts with:
    """Write the dual prompts that a book is collected from."""
    input:
        exclude=lambda w: plan.get_external_prompt_paths(w.task),
    output:
        plan.get_pairs_path("{task}"),
    log:
        LOGS / "book_prompts/{task}.log",
    params:
        stage="saco.study.stages.prompts:make_book_prompts",
        wanted=lambda w: plan.build_book_prompts_job(w.task),
        llm=lambda w: plan.get_book_llm(w.task),
        everyday=lambda w: plan.get_background_prompt_paths() if study.tasks[w.task].kind == "style" else [],
        cache=plan.cache,


use rule base_job as photographs with:
    """List the photographs of a set such as COCO. Download them unless the config names their directory."""
    input:
        prompts=plan.get_prompts_path("{prompt_set}"),
    output:
        ROOT / "photographs" / "{prompt_set}.json",
    log:
        LOGS / "photographs/{prompt_set}.log",
    params:
        stage="saco.study.stages.prompts:list_photographs",
        folder=lambda w: str(plan.get_photographs_directory(w.prompt_set)),
        dataset=lambda w: plan.all_sets[w.prompt_set].spec,
