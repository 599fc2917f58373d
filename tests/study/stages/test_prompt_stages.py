import json

from support.paper_inputs import RING_A_BELL
from support.workflow import load_study_config

from saco.core.seeds import BOOK_SEEDS, EVALUATION_LIMIT
from saco.study.planning.plan import Plan
from saco.study.stages.books import read_samples
from saco.study.stages.prompts import make_book_prompts, make_set, read_image_rows


def build_image_rows(prompt_set, directory):
    make_set(prompt_set, [], None, directory, directory / "set.json")
    return read_image_rows(directory / "set.json")


def test_book_validation_and_evaluation_share_no_seed_or_prompt(tmp_path):
    seeds = {"evaluation": set(), "validation": set()}
    prompts = {"evaluation": set(), "validation": set()}
    for split in seeds:
        plan = Plan(load_study_config("mini-full", split=split))
        for prompt_set in plan.all_sets.values():
            rows = build_image_rows(prompt_set, tmp_path)
            seeds[split].update(row["seed"] for row in rows)
            if prompt_set.spec.source != "objects":  # it has one prompt per object, in both splits
                prompts[split].update(row["prompt"] for row in rows)
    make_book_prompts(plan.build_book_prompts_job("rust"), None, [], tmp_path, tmp_path / "pairs.json")
    samples = read_samples(tmp_path / "pairs.json", 40)[0]
    assert max(seeds["evaluation"]) < EVALUATION_LIMIT < BOOK_SEEDS == samples[0].seed
    assert len({sample.seed for sample in samples}) == 4000
    assert samples[-1].seed < min(seeds["validation"])
    background_captions = json.loads(plan.get_background_prompt_paths()[0].read_text())["captions"]
    other_prompts = {*prompts["validation"], *(sample.harmful for sample in samples), *background_captions}
    assert prompts["evaluation"]
    assert not prompts["evaluation"] & other_prompts


def test_the_field_config_is_planned_and_its_prompt_sets_have_the_planned_size(tmp_path):
    (tmp_path / "rab.csv").write_text(RING_A_BELL)
    plan = Plan(load_study_config("paper", "field", datasets={"rab": {"path": str(tmp_path / "rab.csv")}}))
    assert {"scale-erasure", "s-vare", "uce", "checker", "rewind"} <= set(plan.get_task_methods("nudity"))
    assert plan.shards
    generated_sets = [
        prompt_set
        for prompt_set in plan.all_sets.values()
        if prompt_set.spec.data_source.writes_concept and not prompt_set.sensitive
    ]
    assert generated_sets
    for prompt_set in generated_sets:
        assert len(build_image_rows(prompt_set, tmp_path)) == prompt_set.size
