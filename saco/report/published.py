"""The paper's published values, and the conditions under which a study's values are comparable with them."""

from functools import cache
from pathlib import Path

import pandas as pd

from saco.study.config.sections import ClipConfig, Thresholds
from saco.study.config.study import Config
from saco.study.planning.tables import PAPER_TABLES

PAPER_BACKBONE = "infinity-2b"
PAPER_CLIP = ClipConfig(model="ViT-L-14-quickgelu", pretrained="openai")
PAPER_VLM = "doubao-seed-1-6-flash"
PAPER_OBJECTS = {task.replace("_", " ") for task in PAPER_TABLES}


@cache
def read_published_values() -> pd.DataFrame:
    """Return the columns table, task, method, dataset, metric and value."""
    return pd.read_csv(Path(__file__).with_name("published.csv"))


def is_paper_backbone(model: str) -> bool:
    """`model` is an identity, name@fingerprint."""
    return model.partition("@")[0] == PAPER_BACKBONE


def has_paper_concept(config: Config, task: str) -> bool:
    if task not in config.tasks:
        return False
    task_config = config.tasks[task]
    return task_config.detector == "nudenet" if task == "nudity" else task_config.concept == task.replace("_", " ")


def has_paper_scorer(config: Config, metric: str) -> bool:
    """Return whether the study computes the published `metric` with the paper's model and threshold."""
    has_paper_clip = config.scorers.clip.model_copy(update={"precision": None}) == PAPER_CLIP
    if metric in ("acc_t", "acc_o"):
        return has_paper_clip and config.thresholds.accuracy == Thresholds().accuracy
    if metric == "clip":
        return has_paper_clip
    if metric == "vlm_acc_t":
        return config.vlm is not None and config.vlm.model.startswith(PAPER_VLM)
    if metric in ("image_reward", "fid"):  # no other scorer has these names
        return True
    return config.thresholds.detection == Thresholds().detection  # one of NudeNet's labels


def find_published_values(config: Config, model: str, task: str, dataset: str | None, metric: str) -> dict[str, float]:
    """Return the paper's value by method, or nothing unless the backbone, the concept and the scorer are its own."""
    if not (is_paper_backbone(model) and has_paper_concept(config, task) and has_paper_scorer(config, metric)):
        return {}
    values = read_published_values()
    rows = values[(values.task == task) & (values.dataset == dataset) & (values.metric == metric)]
    return dict(zip(rows.method, rows.value, strict=True))
