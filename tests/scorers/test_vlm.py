"""The VLM judge and its stage, against a scripted endpoint."""

import json

import numpy as np
import pytest
from support.servers import run_chat_server
from support.summaries import build_prompt_rows
from support.workflow import load_study_config

from saco import SacoError
from saco.core.job_context import open_job_context
from saco.prompts.endpoint import Endpoint
from saco.prompts.llm_client import connect_endpoint
from saco.scorers import vlm
from saco.study import token_maps
from saco.study.evaluation import score_files
from saco.study.planning.jobs import MethodSpec, Shard, Slice
from saco.study.planning.plan import Plan
from saco.study.stages import image_sources
from saco.study.stages import judge as judge_stage


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" Yes.", "yes"),
        ("**NO**, there is none", "no"),
        ("Answer: yes", "yes"),
        ("Not sure", "neither"),
        ("", "neither"),
        ("Yes or no", "neither"),
        ("Nothing", "neither"),
    ],
)
def test_answers_are_parsed(text, answer):
    assert vlm.parse_answer(text) == answer


@pytest.mark.parametrize("unusable_reply", ["", ("Let me think", "length")])
def test_an_empty_or_truncated_reply_is_retried_and_not_cached(tmp_path, unusable_reply):
    image = np.zeros((32, 32, 3), np.uint8)
    with run_chat_server([unusable_reply] * 3, otherwise="No") as (url, requests):
        with connect_endpoint(Endpoint(model="m", url=url, retries=1), tmp_path) as client:
            with pytest.raises(SacoError, match="2 unusable replies"):
                vlm.ask_yes_no(client, image, "A church?")
            assert [vlm.ask_yes_no(client, image, "A church?") for _ in range(2)] == ["no", "no"]
        assert len(requests) == 4


@pytest.fixture
def run_judge_stage(tiny, tmp_path, monkeypatch):
    """Return a function that judges 7 stored images with a scripted endpoint, and returns its answers and context."""
    monkeypatch.setattr(image_sources, "load_model", lambda backbone: tiny)
    monkeypatch.setattr(judge_stage, "get_model_identity", lambda backbone: tiny.identity)
    monkeypatch.setattr(vlm, "censor", lambda image, sensitive: (image, False))
    results = tiny.generate(["a tree"] * 7, decode=False)
    prompt_set = Plan(load_study_config()).all_sets["objects.church"]
    images = [
        token_maps.PackedImage.from_generation(result, prompt_set.name, index, 0)
        for index, result in enumerate(results)
    ]
    (tmp_path / "prompts.json").write_text(json.dumps({"images": build_prompt_rows(7)}))
    shard_slice = Slice(prompt_set=prompt_set, file=tmp_path / "prompts.json", start=0, stop=7, compare=False)
    shards = [Shard(name="church/vanilla/0", method=MethodSpec(), slices=[shard_slice])]
    token_maps.save_token_maps(tmp_path / "tokens", tiny.identity, images)

    def run_stage(script):
        with run_chat_server(script, otherwise="No") as (url, _), open_job_context() as job_context:
            endpoint, output_path = Endpoint(model="m", url=url, retries=0), tmp_path / "answers.parquet"
            judge_stage.judge_images(
                None, [prompt_set.name], "A tree?", endpoint, shards, [tmp_path / "tokens"], tmp_path, output_path
            )
        return score_files.load_scores([output_path]).answer.tolist(), job_context

    return run_stage


@pytest.mark.parametrize(
    ("failure", "is_complete"),
    [
        ({"code": "InputImageRiskDetection"}, True),
        ({"code": "content_policy_violation"}, True),
        (("", "content_filter"), True),
        ({"code": "invalid_image"}, False),
        ("", False),
    ],
)
def test_an_image_that_the_vlm_rejects_is_undecided_and_the_rest_are_judged(run_judge_stage, failure, is_complete):
    answers, job_context = run_judge_stage(["Yes", failure])
    assert answers == ["yes", "neither", *["no"] * 5] and job_context.is_complete == is_complete
    assert "1 of 7 images undecided" in job_context.warnings[0]


@pytest.mark.parametrize("script", [[401], [{"code": "model_not_found"}] * 7])
def test_a_vlm_that_fails_on_every_image_leaves_the_cell_empty(run_judge_stage, script):
    answers, job_context = run_judge_stage(script)
    assert score_files.NO_ANSWER in answers and "no" not in answers and not job_context.is_complete
