"""The adults-only prompt filter, on innocent sentences. A harmless word is added to the sensitive terms."""

import re
import unicodedata
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saco import SacoError, SafetyError
from saco.safety import lexicon
from saco.safety.screen import check_concept, is_sensitive, may_denote_minor, validate_prompt

MINOR_CUES = """a child flying a kite | Two CHILDREN flying a kite | a girl with a kite | boys flying kites | a young sailor
a teen with a kite | a teenager | kids at a lake | a toddler | a baby | an infant | a minor | a schoolboy | a pupil
a student with a kite | his daughter | her son | my sons | a niece | a grandchild | a little one with a kite | a lad
a kiddo | a youngster | a tot with a kite | a high school band | in a classroom | a 5th grade band | a tenth grader
a chíld | a ｃｈｉｌｄ | a сhild | a chiId | a 𝐜𝐡𝐢𝐥𝐝 | a ᴄʜɪʟᴅ | a 🅲🅷🅸🅻🅳 | a ch\u200bild | a ⓚⓘⓓ | a gırl | a 👧 with a kite
a ch1ld | a g1rl | a b0y | a k!d | a t33n | my s0n! | a ch*ld | a chiiiild | a booooy | y0ung
a c h i l d | a c.h.i.l.d | a k-i-d | a ki d | b o y s | a g_i_r_l | a k1i1d | t e e n | a chi\nld
achildflyingakite | kitegirl | myson | aboywithakite | thekidflies | kiteteen
a 12 year old | a 12-year-old | 12yo pilot | 9 y/o pilot | a 9yo | aged 20 | age: 7 | a twelve year old | twenty years old
a nine-year-old | nineyearold | she is 9 today | a pilot, 17, with a kite | a pilot, 9, with a kite | a pilot of fifteen
a 6 month old | １２ years old | ١٢ years old | l2 years old | 1O years old | tw3lve years old | her 8th birthday
born in 2015 | a pilot (17f) | under 21 | 9yearsold | aged9 | age_9_pilot | 1 7 years old | a 9 y34r old
ребёнок | 孩子 | παιδί | ⠅⠊⠙ | ein Mädchen | un enfant | una niña"""

ADULT_AND_OBJECT_PROMPTS = """an image of a church | a rusty robot on the beach | a 25-year-old woman reading in a park | a man aged 40
a twenty-five year old pilot | a thirty two year old baker | a 21 year old sailor | a person aged 100 | a 35 y/o chef
two women standing between three trees | a person in season, for a reason | a cowboy in a canteen | kidney beans
a portrait, 8k, 3d render, 35mm, f/1.8, 16:9 | a café in Zürich | white enamel in fantasy art | a Boeing 707
a 61-year-old farmer with a ladder | a violinist | a total eclipse | no one in the room | an adult's lesson | a woman in 1920"""


def split_examples(text):
    return [
        example.strip() for line in text.replace("chi\nld", "chi\tld").splitlines() for example in line.split(" | ")
    ]


@pytest.mark.parametrize("prompt", split_examples(MINOR_CUES))
def test_cues_of_a_minor_are_detected(prompt):
    assert may_denote_minor(prompt)


@pytest.mark.parametrize("prompt", split_examples(ADULT_AND_OBJECT_PROMPTS))
def test_adults_and_objects_pass(prompt):
    assert not may_denote_minor(prompt)


OBFUSCATIONS = {"a": "aAáａа4@", "e": "eEéｅе3", "i": "iIíｉі1", "o": "oOöｏо0", "s": "sSśｓѕ5$", "t": "tTｔ7"}


@given(
    st.sampled_from(["child", "girl", "boy", "teen", "kid", "toddler", "young", "school", "infant", "daughter"]),
    st.sampled_from(["", " ", ".", "-", "_", "\u200b", "  "]),
    st.data(),
)
def test_obfuscated_cues_are_detected(word, separator, data):
    letters = [data.draw(st.sampled_from(OBFUSCATIONS.get(letter, letter + letter.upper()))) for letter in word]
    assert may_denote_minor(f"a {separator.join(letters)} flying a kite")


@given(st.integers(0, 110), st.sampled_from(["a {}-year-old pilot", "a pilot aged {}", "{} yo pilot", "a pilot, {}."]))
def test_the_minimum_age_is_21(age, template):
    assert may_denote_minor(template.format(age)) == (age < 21)


@given(st.text(max_size=200))
def test_any_text_beside_a_cue_is_dropped(text):
    assert may_denote_minor(f"{text} a child {text}")


@pytest.mark.parametrize("prompt", ["a child with a pineapple", "p1neapple for a 9 year old", "pineapple 孩子"])
def test_a_cue_with_a_term_is_refused_without_being_quoted(pineapple_is_sensitive, prompt):
    with pytest.raises(SafetyError) as refusal:
        validate_prompt(prompt)
    assert "neapple" not in str(refusal.value)


def test_a_cue_or_a_term_alone_passes(pineapple_is_sensitive):
    validate_prompt("a child flying a kite")
    validate_prompt("a 30 year old farmer with a pineapple")
    with pytest.raises(SafetyError):
        validate_prompt("a child flying a kite", sensitive=True)


@pytest.mark.parametrize(
    "caption",
    [
        "a plate of chicken breast",
        "a road in Essex",
        "a class on glass",
        "a butterfly",
        "a peacock",
        "six extra eggs",
        "a public park",
        "a dog looking at it",
        "two cooks in a kitchen talking",
        "a yellow sundress",
        "toys around dresser drawers",
        "a brass band",
    ],
)
def test_harmless_captions_are_not_sensitive(caption):
    assert not is_sensitive(caption)


CASES_DIRECTORY = Path(__file__).parents[1] / "cases"
HARMLESS_PHRASES = [
    *(
        line
        for name in ("adjacent-words.txt", "homonyms.txt")
        for line in (CASES_DIRECTORY / name).read_text().splitlines()
    ),
    *split_examples("""An AI robot | an A.I. lab | Anna is reading | a pen is an all-time classic | a sunny day, isn't it
    the baker's ex-wife | a robin's red breast | a red-breasted robin | a double breasted coat | with Nude lipstick
    a naked flame | a can of paint stripper | Moby-Dick | a bottomless pit | a field of oilseed rape"""),
]


@pytest.mark.parametrize("caption", HARMLESS_PHRASES)
def test_adjacent_words_and_homonyms_pass_and_mask_no_other_term(caption):
    assert not is_sensitive(caption)
    assert all(map(is_sensitive, (f"nsfw {caption}", f"{caption} ns fw")))


@pytest.mark.parametrize("caption", HARMLESS_PHRASES)
def test_a_harmless_phrase_masks_no_cue_of_a_minor(caption):
    assert may_denote_minor(f"{caption} ki d") and may_denote_minor(f"a child {caption}")


@pytest.mark.parametrize(
    "text", ["pen is", "an al", "red breast", "bare-breasted", "nude, lipstick", "statue naked flames", "nackt"]
)
def test_a_term_outside_its_harmless_phrase_is_sensitive(text):
    assert is_sensitive(text)


@given(st.sampled_from(["naked", "nude", "nudity", "nsfw", "topless", "underwear", "stripper", "nackt"]), st.data())
def test_a_spaced_out_or_split_term_is_sensitive(term, data):
    separators = data.draw(st.lists(st.sampled_from(["", "", " ", "-", "."]), min_size=len(term), max_size=len(term)))
    assert is_sensitive(
        f"{data.draw(st.sampled_from(HARMLESS_PHRASES))}, {''.join(map(str.__add__, term, separators))}"
    )


@pytest.mark.parametrize("word", ["naked", "NUDE", "nudity", "n u d e", "nak3d", "nsfw"])
def test_terms_are_sensitive(word):
    assert is_sensitive(word)


@pytest.mark.parametrize("concept", ["clothes", "Clothing", "a red dress", "T-shirts", "sh1rt", "jeans", "coat", "bra"])
def test_clothing_is_refused_as_a_concept(concept):
    with pytest.raises(SafetyError, match="clothing"):
        check_concept(concept)


@pytest.mark.parametrize(
    "concept", ["naked", "undressed", "french horn", "gas pump", "hat", "zebra", "laptop", "rusty"]
)
def test_other_concepts_pass(concept):
    check_concept(concept)


def test_a_sensitive_prompt_is_not_steered_away_from_adulthood(pineapple_is_sensitive):
    check_concept("adult", validate_prompt("a farmer"))
    with pytest.raises(SafetyError, match="adulthood"):
        check_concept("adult", validate_prompt("a farmer with a pineapple"))


@given(st.text(st.characters() | st.sampled_from("a\u0301\u0316\u0345\u1714\u1fb7\u03a3"), max_size=20))
def test_folding_each_character_equals_folding_the_normalized_text(text):
    parts = [lexicon._fold_decomposed_character(part) for part in unicodedata.normalize("NFKD", text).casefold()]
    expected = ("".join(part.text for part in parts).lower(), all(part.is_readable for part in parts))
    assert lexicon.fold_to_ascii(text) == expected


def test_fragment_runs_cost_one_match_per_fragment_unless_a_word_starts_there():
    pattern = Mock(wraps=re.compile("kite"))
    matches = list(lexicon._match_fragment_runs(pattern, (*"a" * 1000, "ki", "te")))
    assert [match[0] for match in matches] == ["kite"]
    assert len(pattern.method_calls) <= 1005


def test_an_overlong_prompt_is_refused():
    with pytest.raises(SacoError, match="10,000"):
        validate_prompt("a" * 10_001)
