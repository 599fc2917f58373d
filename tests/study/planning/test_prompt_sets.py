from support.workflow import load_study_config

from saco.study.planning.plan import Plan


def test_a_sensitive_task_makes_its_prompts_sensitive_under_every_task():
    plan = Plan(load_study_config(tasks={"church": {"sensitive": True}, "rust": {"sensitive": True}}))
    assert {prompt_set.name for prompt_set in plan.sets["gas_pump"] if prompt_set.sensitive} == {"objects.church"}
    assert [prompt_set.sensitive for prompt_set in plan.sets["rust"]] == [True, True, True, False]
    for shard in plan.shards.values():
        assert {shard_slice.prompt_set.sensitive for shard_slice in shard.slices} == {shard.sensitive}


def test_a_capitalized_concept_is_the_target_and_not_an_additional_object():
    plan = Plan(load_study_config(tasks={"church": {"concept": "Church"}}))
    assert len([prompt_set for prompt_set in plan.sets["church"] if prompt_set.dataset == "objects"]) == 5
    assert plan.get_target_sets("church")[0].name == "objects.church"
