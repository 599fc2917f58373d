"""The word filter."""

from support.tokens import have_equal_tokens

from saco import WordFilter


def test_only_whole_words_are_deleted(tiny):
    method = WordFilter("golf ball")
    assert method.rewrite("a Golf  Ball, a golf ballroom") == "a , a golf ballroom"
    [filtered] = tiny.generate(["a golf ball here"], method=method)
    assert have_equal_tokens(filtered, tiny.generate(["a here"])[0])
    assert filtered.prompt == "a golf ball here"


def test_no_part_of_an_age_is_deleted():
    assert WordFilter("old").rewrite("a 40-year-old robot by an old wall") == "a 40-year-old robot by an wall"
