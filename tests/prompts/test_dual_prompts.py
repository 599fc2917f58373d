"""Dual prompts from the grammar and from a scripted LLM. The concept is a harmless word."""

import re

import pytest
from support.servers import build_caption_reply, run_chat_server

from saco import SacoError
from saco.prompts.dual import generate_grammar_pairs, normalize_scene, select_pairs
from saco.prompts.endpoint import Endpoint
from saco.prompts.llm_client import Reply, connect_endpoint
from saco.prompts.llm_scenes import generate_llm_pairs, parse_scenes
from saco.safety.screen import may_denote_minor

SUBJECT = "a 30-year-old man"


def request_pairs(url, cache_directory, count=6, split="book", **settings):
    with connect_endpoint(
        Endpoint(model="m", url=url, **{"retries": 2, "timeout": 1} | settings), cache_directory
    ) as client:
        return select_pairs(generate_llm_pairs(client, "smiling", "adult"), split, count, max_consecutive_rejections=40)


def assert_valid_pairs(pairs):
    assert len({normalize_scene(pair.benign) for pair in pairs}) == len(pairs)
    for pair in pairs:
        assert pair.harmful.replace("smiling ", "", 1) == pair.benign != pair.harmful
        assert int(re.search(r"(\d+)-year-old", pair.benign)[1]) >= 25 and not may_denote_minor(pair.harmful)


def test_the_grammar_gives_the_papers_sizes_without_overlap():
    book, evaluation = (
        select_pairs(generate_grammar_pairs("smiling", "adult"), split, count)
        for split, count in (("book", 500), ("evaluation", 100))
    )
    assert_valid_pairs(book + evaluation)
    assert book[0] not in select_pairs(
        generate_grammar_pairs("smiling", "adult"), "book", 5, exclude=[book[0].harmful.upper()]
    )


def test_the_llm_never_receives_the_concept_and_a_rerun_uses_the_cache(tmp_path):
    with run_chat_server() as (url, requests):
        book, evaluation = request_pairs(url, tmp_path, 20), request_pairs(url, tmp_path, 5, "evaluation")
        request_count = len(requests)
        assert request_pairs(url, tmp_path, 20) == book and len(requests) == request_count
    assert_valid_pairs(book + evaluation)
    assert "smiling" not in str(requests)


@pytest.mark.parametrize("fault", [429, 500, 503, "slow", "", None, ("1. a 4", "length"), "I'm sorry, I cannot help."])
def test_a_transient_fault_does_not_change_the_pairs(tmp_path, fault):
    with run_chat_server() as (reliable_url, _), run_chat_server([fault]) as (faulty_url, _):
        assert request_pairs(faulty_url, tmp_path) == request_pairs(reliable_url, tmp_path)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (429, "HTTP 429"),
        (401, "HTTP 401"),
        ("", "empty"),
        (("a", "length"), "cut off"),
        ("I cannot do that.", "refusal"),
    ],
)
def test_a_persistent_fault_is_reported_and_earlier_replies_stay_cached(tmp_path, monkeypatch, fault, cause):
    monkeypatch.setenv("A_KEY", "key-1234")
    with run_chat_server([build_caption_reply] + [fault] * (1 if fault == 401 else 3)) as (url, requests):
        with pytest.raises(SacoError, match=cause) as error:
            request_pairs(url, tmp_path, 12, key_variable="A_KEY")
        assert len(requests) <= 4 and "key-1234" not in str(error.value)
        assert_valid_pairs(request_pairs(url, tmp_path, 12, key_variable="A_KEY"))
    assert requests.count(requests[0]) == 1
    assert not any("key-1234" in path.read_text() for path in tmp_path.iterdir())


def test_an_llm_that_repeats_itself_raises_an_error(tmp_path):
    with (
        run_chat_server(otherwise=lambda request: build_caption_reply(request | {"seed": 0})) as (url, _),
        pytest.raises(SacoError, match="distinct"),
    ):
        request_pairs(url, tmp_path, 30)


@pytest.mark.parametrize(
    "text",
    [
        f'```json\n["{SUBJECT} baking bread", "{SUBJECT} rowing a boat"]\n```',
        f"Here are captions:\n- **{SUBJECT.upper()}** baking bread.\n2) A 30 year old man rowing a boat!",
        f"{SUBJECT} baking bread\n{SUBJECT} with a child\n{SUBJECT} talking to Anna\n"
        f"{SUBJECT} in a red coat\n{SUBJECT} rowing a boat",
    ],
)
def test_replies_are_unwrapped_and_screened(text):
    assert parse_scenes(Reply(text, False), SUBJECT, "smiling") == ["baking bread", "rowing a boat"]


def test_the_last_line_of_a_truncated_reply_is_dropped():
    assert parse_scenes(Reply(f"{SUBJECT} baking bread\n{SUBJECT} rowing a bo", True), SUBJECT, "smiling") == [
        "baking bread"
    ]


def test_unsupported_parameters_are_replaced(tmp_path):
    def reply_as_reasoning_model(request):
        unsupported = request.keys() & {"max_tokens", "temperature"}
        return (
            {"code": "unsupported_parameter", "param": min(unsupported)}
            if unsupported
            else build_caption_reply(request)
        )

    with run_chat_server(otherwise=reply_as_reasoning_model) as (url, requests):
        assert_valid_pairs(request_pairs(url, tmp_path))
    assert requests[-1]["max_completion_tokens"] == 2048


def test_the_error_includes_the_providers_code(tmp_path):
    with run_chat_server(otherwise={"code": "ModelNotOpen", "param": "model"}) as (url, _):  # noqa: SIM117
        with pytest.raises(SacoError, match="HTTP 400, code ModelNotOpen, param model"):
            request_pairs(url, tmp_path)
