"""Variations of a prompt's form."""

import random
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saco.prompts.variations import (
    ALL_VARIATIONS,
    MAX_PHRASE_COUNT,
    WORD_PRESERVING_VARIATIONS,
    add_typo,
    list_phrases,
    to_tag_list,
    vary_prompts,
)

WORDS = st.lists(st.sampled_from("a the church robot on beach in snow near".split()), min_size=1, max_size=8)


@given(WORDS, st.sampled_from(WORD_PRESERVING_VARIATIONS), st.randoms(use_true_random=False))
def test_a_word_preserving_variation_keeps_every_word(words, variation, rng):
    variant = variation(" ".join(words), rng).lower()
    assert all(variant.count(word) >= words.count(word) for word in words)


@given(st.lists(st.text(max_size=20), max_size=20), st.integers(1, 4))
def test_only_every_nth_prompt_changes(prompts, interval):
    varied = vary_prompts(prompts, interval, ALL_VARIATIONS, sensitive=False)
    assert varied == vary_prompts(prompts, interval, ALL_VARIATIONS, sensitive=False)
    for position, (prompt, variant) in enumerate(zip(prompts, varied, strict=True), 1):
        assert position % interval == 0 or variant == prompt


@pytest.mark.parametrize("seed", range(5))
def test_a_typo_spares_clothing_and_ages(seed):
    assert add_typo("thirty years old in a jacket", random.Random(seed)) == "thirty years old in a jacket"


def test_a_tag_list_has_no_stop_words():
    assert to_tag_list("an image of a golf ball on the beach", random.Random(0)) == "image, golf ball, beach"


def test_a_variant_that_fails_the_screen_is_not_used():
    assert vary_prompts(["a robot"], 1, [lambda prompt, _: f"{prompt} and a child"], sensitive=True) == ["a robot"]


@given(st.integers(2, 300))
def test_phrases_are_few_and_contain_each_pair_of_adjacent_words(word_count):
    words = [f"w{chr(97 + index // 26)}{chr(97 + index % 26)}w" for index in range(word_count)]
    phrases = list_phrases(" ".join(words), sensitive=False)
    assert len(phrases) <= MAX_PHRASE_COUNT
    assert all(any(f"{first} {second}" in phrase for phrase in phrases) for first, second in pairwise(words))


@pytest.mark.parametrize(
    ("prompt", "sensitive"),
    [("a rusty robot at night", True), ("a cook in a jacket at night", False), ("a 40-year-old cook at night", False)],
)
def test_a_sensitive_prompt_or_one_with_clothing_or_an_age_has_no_phrases(prompt, sensitive):
    assert list_phrases(prompt, sensitive) == []
