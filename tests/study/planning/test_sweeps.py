import pytest
from support.workflow import load_study_config

from saco.study.planning.plan import Plan
from saco.study.planning.tables import plan_tables

ABLATIONS = {"tasks": ["church"], "share": [0.1], "radius": [2], "scales": [[3, 4]], "cross_scale": [True]}


@pytest.fixture(scope="module")
def plan():
    sweep = {"saco": {"radius": [None, 2]}}
    return Plan(load_study_config("smoke", repeats=2, ablations=ABLATIONS, sweep=sweep))


def test_each_ablation_runs_once_under_its_label(plan):
    runs = plan.get_summarized_runs("church", "ablations")
    assert list(runs) == ["vanilla", "share-0.1", "radius-2", "scales-3to4", "cross_scale-true"]
    [run] = runs["radius-2"]
    assert [shard.name for shard in run] == ["church/ablation.radius-2/0", "church/ablation.radius-2/benign-0"]
    assert plan_tables(plan)["ablations"].values == [plan.root / "ablations/church.values.parquet"]


def test_a_share_ablation_changes_the_book_and_the_others_change_the_method(plan):
    [share] = plan.shards["church/ablation.share-0.1/0"].method.parts
    [radius] = plan.shards["church/ablation.radius-2/0"].method.parts
    assert (share.books, share.config.recipe.radius) == ([plan.root / "ablations/church/share-0.1.safetensors"], None)
    assert (radius.books, radius.config.recipe.radius) == ([plan.root / "collected/church.safetensors"], 2)


def test_ablations_do_not_depend_on_the_configs_methods():
    plan = Plan(load_study_config("smoke", methods={"saco": None}, ablations=ABLATIONS))
    assert len(plan.runs_by_directory["ablations"]) == 4


def test_a_sweep_is_repeated_and_reuses_the_shards_of_an_unchanged_method(plan):
    unchanged_name, changed_name = plan.variants
    runs = plan.get_summarized_runs("church", "sweeps")
    assert [run[0].name for run in runs[unchanged_name]] == ["church/saco/0", "church/saco.repeat1/0"]
    assert [run[0].name for run in runs[changed_name]] == [f"church/{changed_name}{end}/0" for end in ("", ".repeat1")]
