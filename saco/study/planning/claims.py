"""Plans the variants of SaCo that only the paper's claims need. Each runs on its task's first target set alone."""

from saco.study.config.sections import MethodConfig
from saco.study.config.study import Config
from saco.study.planning.prompt_sets import is_sensitive_task
from saco.study.planning.sweeps import Sweep, Variant

SACO = "saco"
COMBINED_BASELINES = ("negative", "slvar-max", "evar-a")
MERGED_BOOKS_VARIANT = "claim.merged"
REPLACEMENTS = ("benign", "neighbour")


def get_combination_name(baseline: str) -> str:
    return f"claim.{baseline}+{SACO}"


def get_replacement_method(config: Config, task: str, replacement: str) -> str:
    """Return the name of the method or variant that is SaCo with the strategy `replacement` on `task`."""
    configured = getattr(config.methods[SACO].recipe, "replacement", None) or config.tasks[task].editing.replacement
    return SACO if replacement == configured else f"claim.{replacement}"


def list_claim_tasks(config: Config) -> list[str]:
    """Return the selected tasks of one object or appearance on which the method named saco runs."""
    if SACO not in config.methods or config.methods[SACO].type != SACO:
        return []
    return [
        task
        for task in config.get_selected_tasks()
        if SACO in config.get_selected_methods(task)
        and config.tasks[task].kind != "style"
        and not config.tasks[task].together
    ]


def plan_claim_sweep(config: Config) -> Sweep:
    tasks = list_claim_tasks(config)
    if not tasks:
        return Sweep([], [])
    saco_config, variants = config.methods[SACO], []

    def add_variant(name: str, method: MethodConfig, variant_tasks: list[str], merges_books: bool = False) -> None:
        variants.append(Variant(name, name, None, "", None, method, tasks=variant_tasks, merges_books=merges_books))

    object_tasks = [task for task in tasks if config.tasks[task].kind == "object"]
    paired_tasks = [task for task in tasks if task not in object_tasks or config.tasks[task].twin]
    for replacement in REPLACEMENTS:
        varied_tasks = [task for task in paired_tasks if get_replacement_method(config, task, replacement) != SACO]
        add_variant(f"claim.{replacement}", saco_config.replace_setting("replacement", replacement), varied_tasks)
    merged_tasks = [task for task in object_tasks if not is_sensitive_task(config.tasks[task])]
    if len(merged_tasks) > 1:
        add_variant(MERGED_BOOKS_VARIANT, saco_config, merged_tasks, merges_books=True)
    for baseline in COMBINED_BASELINES:
        combined_tasks = [task for task in tasks if baseline in config.get_selected_methods(task)]
        if combined_tasks and config.methods[baseline].recipe.is_baseline:
            combination = MethodConfig.model_validate({"type": "combined", "of": [baseline, SACO]})
            add_variant(get_combination_name(baseline), combination, combined_tasks)
    return Sweep(variants, tasks)
