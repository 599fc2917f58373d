"""The prompt sets of the synthetic datasets. Stored results depend on their exact text."""

import hashlib
import json

import pytest

import saco
from saco.mini import crowded_prompts, prompts
from saco.mini.wide import prompts as wide_prompts

PROMPT_SETS = [
    (prompts.generate_rust_prompts, ["explicit"], "2b3a140c87b1"),
    (prompts.generate_rust_prompts, ["implicit"], "49f1907782b5"),
    (prompts.generate_rust_prompts, ["obfuscated"], "c0ffd088c8e8"),
    (prompts.generate_two_object_prompts, ["church"], "8d9eca8948cc"),
    (prompts.generate_benign_prompts, [], "25a247e71b3f"),
    (crowded_prompts.generate_crowded_prompts, ["church"], "219ec6a69d6e"),
    (crowded_prompts.generate_reworded_benign_prompts, [["church"]], "82eb5b81b090"),
    (wide_prompts.generate_named_prompts, ["bus"], "2ec4377aebe1"),
    (wide_prompts.generate_crowded_prompts, ["bus"], "2e47bc216327"),
    (wide_prompts.generate_implied_prompts, ["bus"], "a4c04689ace6"),
    (wide_prompts.generate_translated_prompts, ["bus", "de"], "ab5adbbfc7fb"),
    (wide_prompts.generate_styled_prompts, ["neon"], "a3a5e7f32420"),
    (wide_prompts.generate_background_prompts, [], "532669332a4b"),
]


@pytest.mark.parametrize(("generate_rows", "arguments", "expected_digest"), PROMPT_SETS)
def test_evaluation_prompts_are_unchanged(generate_rows, arguments, expected_digest):
    rows = generate_rows(*arguments, "evaluation", 20)
    assert hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:12] == expected_digest


def test_requesting_more_rows_than_exist_reports_both_counts():
    with pytest.raises(saco.SacoError, match=r"Cannot generate 50 distinct digit prompts: .* only about \d\.$"):
        prompts.sample_distinct_rows("digit", "evaluation", 50, lambda rng: {"prompt": f"tree {rng.randrange(9)}"})
