from dataclasses import asdict

from snakemake.utils import available_cpu_count

from saco.mini.training.wide_model import RECIPE as WIDE_RECIPE


use rule base_job as train_mini with:
    """Train the mini model from scratch, or resume from the last checkpoint."""
    output:
        directory(study.results_dir / "trained" / "mini"),
    log:
        LOGS / "train_mini.log",
    threads: available_cpu_count()  # Snakemake caps it at --cores
    params:
        stage="saco.mini.training.mini_model:train",
        checkpoints=study.results_dir / "trained" / "checkpoints",
        recipe={},


use rule train_mini as train_wide with:
    """Train the wide model from scratch, or resume from the last checkpoint."""
    output:
        directory(study.results_dir / "trained" / "wide"),
    log:
        LOGS / "train_wide.log",
    params:
        stage="saco.mini.training.wide_model:train",
        checkpoints=study.results_dir / "trained" / "checkpoints" / "wide",
        recipe=asdict(WIDE_RECIPE),
