import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.workflow import load_study_config

from saco.study.planning.plan import Plan


@given(st.integers(1, 30), st.integers(1, 90), st.integers(1, 40))
def test_shards_cover_each_image_once_in_the_same_batches(batch_size, shard_size, image_count):
    overrides = {"backbone": {"batch_size": batch_size}, "datasets": {"objects": {"images": image_count}}}
    plan = Plan(load_study_config("smoke", shard_size=shard_size, **overrides))
    expected = [(prompt_set.name, index) for prompt_set in plan.sets["church"] for index in range(prompt_set.size)]
    for method in ("vanilla", "saco"):
        covered = []
        for shard in plan.runs["church", method]:
            for shard_slice in shard.slices:
                assert shard_slice.start % batch_size == 0
                covered += [(shard_slice.prompt_set.name, i) for i in range(shard_slice.start, shard_slice.stop)]
        assert sorted(covered) == sorted(expected)
    for shard in plan.shards.values():
        assert sum(shard_slice.stop - shard_slice.start for shard_slice in shard.slices) <= max(shard_size, batch_size)


@pytest.mark.parametrize("shard_size", [4, 1000])
def test_top_one_accuracy_has_the_same_distractor_classes_in_every_shard(shard_size):
    plan = Plan(load_study_config(shard_size=shard_size, backbone={"batch_size": 4}))
    class_lists = {tuple(names) for shard in plan.shards for names in plan.get_distractor_classes(shard).values()}
    assert class_lists == {("church", "french horn", "gas pump", "golf ball", "parachute")}


@pytest.mark.parametrize("limit", [None, 3, 25])
@pytest.mark.parametrize(("names", "tasks"), [([], ["rust"]), ([], ["church"]), (["wide"], ["car", "four", "sepia"])])
def test_a_subset_plans_every_set_of_its_shards_and_keeps_the_jobs_of_shared_names(names, tasks, limit):
    whole = Plan(load_study_config(*names))
    subset = Plan(load_study_config(*names, subset={"tasks": tasks, "limit": limit}))
    assert {name for shard in subset.shards.values() for name in shard.set_names} <= subset.all_sets.keys()
    for name, shard in subset.shards.items():
        assert ".limit" in name or "claim.merged" in name or shard == whole.shards[name]
