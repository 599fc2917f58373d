"""The plan of configs/wide.yaml."""

from support.workflow import load_study_config

from saco.mini.wide.objects import OBJECTS, STYLES, get_hard_negatives
from saco.study.planning.plan import Plan


def test_the_plan_has_a_task_per_concept_and_compares_every_method_on_three():
    plan = Plan(load_study_config("wide"))
    single_tasks = [task for task in plan.config.tasks.values() if not task.together]
    assert {task.concept for task in single_tasks} == {*OBJECTS, *STYLES}
    assert not any(task.also for task in single_tasks)
    assert all(task.look_alikes == get_hard_negatives(task.concept) for task in single_tasks if task.kind == "object")
    assert len(plan.get_common_tasks()) == 3
    assert len(plan.get_task_methods("church")) == len(plan.config.methods)
    member_tasks = plan.config.get_member_tasks("twelve")
    member_shards = {shard.name for task in member_tasks for shard in plan.runs[task, "vanilla"]}
    assert {shard.name for shard in plan.runs["twelve", "vanilla"]} <= member_shards
