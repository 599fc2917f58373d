from snakemake.utils import min_version

min_version("9.18.2")


report: "rules/captions/study.rst"


include: "rules/common.smk"  # validates the config and plans the study
include: "rules/base.smk"  # the two rules that every job inherits from
include: "rules/check.smk"
include: "rules/prompts.smk"
include: "rules/books.smk"
include: "rules/erase.smk"
include: "rules/generate.smk"
include: "rules/score.smk"
include: "rules/report.smk"
include: "rules/mini.smk"


reader.register_stage_rules(STAGE_VERSIONS)


# These rules need internet access, which compute nodes may lack.
localrules:
    fetch,
    prompt_set,
    book_prompts,
    reward_env,
    photographs,


rule all:
    default_target: True
    input:
        [TABLES / f"{name}.csv" for name in [*tables, *data_tables] if name != "ablations"],
        [FIGURES / f"{name}.png" for name in [*galleries, *charts]],
        plan.report_directory / "index.html",


rule sweep:
    input:
        get_sweep_files,


rule ablations:
    input:
        TABLES / "ablations.csv",
