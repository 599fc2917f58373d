"""Plans index.html: what was run, and the order of its tables and figures."""

from pathlib import Path

from saco.core.config_model import ConfigModel
from saco.study.planning.figures import Gallery
from saco.study.planning.label_sources import describe_scorers
from saco.study.planning.plan import Plan
from saco.study.planning.tables import CURVE_TABLES, TableSpec

SACO_FIGURES = (6, 7, 8, 14, 15)  # they show SaCo's prompts, strategies and books, whatever the study's methods are


class PageItem(ConfigModel):
    """A table's HTML file, a figure's PNG file, or a task's HTML fragment."""

    anchor: str
    label: str  # in the navigation; an item without one is not listed
    path: Path
    title: str = ""  # of a figure


class PagePart(ConfigModel):
    title: str
    items: list[PageItem]


class Page(ConfigModel):
    """`facts` describe the run, by topic. `substitutes` say where it differs from the paper's study."""

    title: str
    facts: dict[str, str]
    substitutes: list[str]
    parts: list[PagePart]

    @property
    def files(self) -> list[Path]:
        return [item.path for part in self.parts for item in part.items]


def _describe_run(plan: Plan) -> dict[str, str]:
    config = plan.config
    methods = dict.fromkeys(method for task in plan.tasks for method in plan.get_task_methods(task))
    shards = {shard.name: shard for run in plan.runs.values() for shard in run}
    datasets = dict.fromkeys(prompt_set.dataset for prompt_set in plan.all_sets.values())
    facts = {
        "Backbone": plan.backbone if config.generates_images else "none: the images are files",
        "Concepts": ", ".join(config.tasks[task].concept for task in plan.tasks),
        "Methods": ", ".join(methods),
        "Data sets": ", ".join(f"{name} ({config.datasets[name].source})" for name in datasets),
        "Images": f"up to {sum(shard.image_count for shard in shards.values()):,} over all methods",
        "Scorers": describe_scorers(config),
    }
    if config.subset.name:
        facts["Subset"] = config.subset.name
    return facts


def _list_substitutes(plan: Plan) -> list[str]:
    config, scorers, sentences = plan.config, plan.config.scorers, []
    if not config.generates_images:
        return []
    if plan.backbone != "infinity-2b":
        sentences.append(
            f"The model {plan.backbone} stands in for Infinity-2B, so no number here reproduces the paper's."
        )
    for name in plan.get_single_concept_tasks("appearance"):
        task = config.tasks[name]
        if task.detector != "nudenet":
            detector = Path(str(task.detector)).stem
            sentences.append(
                f"The task {name} ({task.concept} {task.subject}) stands in for nudity, and the {detector} detector "
                "for NudeNet."
            )
    sources = {prompt_set.dataset: prompt_set.spec for prompt_set in plan.all_sets.values()}
    for name, dataset in sources.items():
        if dataset.role == "benign" and dataset.source != "coco":
            sentences.append(f"The data set {name} ({dataset.source}) stands in for COCO's captions.")
    if not scorers.clip.model.startswith("ViT-L-14"):
        sentences.append(f"CLIP {scorers.clip.model} stands in for CLIP ViT-L/14.")
    if scorers.fid == "clip":
        sentences.append("FID on CLIP's features stands in for FID on Inception's.")
    if config.vlm and any(map(plan.get_vlm_methods, plan.tasks)):
        sentences.append(f"The VLM is {config.vlm.model}. The paper's is doubao-seed-1-6-flash.")
    if "image_reward" not in scorers.raters:
        sentences.append("ImageReward is not measured. To add it: saco run --config 'scorers.image_reward={}'")
    return sentences


def plan_page(
    plan: Plan, tables: dict[str, TableSpec], charts: dict[str, TableSpec], galleries: dict[str, Gallery]
) -> Page:
    directory = plan.report_directory

    def list_table_items(stem: str, label: str) -> list[PageItem]:
        return (
            [PageItem(anchor=stem, label=label, path=directory / "tables" / f"{stem}.html")] if stem in tables else []
        )

    def build_figure_item(stem: str, label: str, title: str) -> PageItem:
        return PageItem(anchor=f"{stem}.png", label=label, path=directory / "figures" / f"{stem}.png", title=title)

    paper_tables = sorted(
        (stem for stem in tables if tables[stem].is_paper_layout), key=lambda stem: tables[stem].number or 99
    )
    table_items = []
    for stem in paper_tables:
        spec = tables[stem]
        table_items += list_table_items(stem, f"Table {spec.number}" if spec.number else str(spec.task))
    figure_items = [
        build_figure_item(stem, f"Figure {gallery.number}", gallery.heading).model_copy(update={"anchor": stem})
        for stem, gallery in galleries.items()
        if plan.has_method_type("saco") or gallery.number not in SACO_FIGURES
    ]
    ranking_items = []
    for stem, chart in (("leaderboard", "tradeoff"), *((stem, stem) for stem in CURVE_TABLES)):
        ranking_items += list_table_items(stem, stem)
        if chart in charts:
            ranking_items.append(build_figure_item(chart, "", charts[chart].title))
    task_items = []
    for task in dict.fromkeys([*plan.get_featured_tasks(), *plan.tasks]):
        task_items += list_table_items(f"task_{task}", task)
        task_items.append(PageItem(anchor=f"images_{task}", label="", path=plan.get_task_page_path(task)))
    parts = {
        "Claims": list_table_items("claims", "claims"),
        "Metrics": list_table_items("metrics", "metrics"),
        "The paper's tables": table_items,
        "The paper's figures": figure_items,
        "All methods": ranking_items + list_table_items("cost", "cost"),
        "By task": task_items,
    }
    return Page(
        title=f"The Safe Codebook study on {plan.backbone}"
        if plan.config.generates_images
        else "Scores of image files",
        facts=_describe_run(plan),
        substitutes=_list_substitutes(plan),
        parts=[PagePart(title=title, items=items) for title, items in parts.items() if items],
    )
