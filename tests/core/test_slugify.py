from hypothesis import given
from hypothesis import strategies as st

from saco.core.files import slugify


@given(st.text(), st.text())
def test_distinct_names_give_distinct_safe_file_names(first_name, second_name):
    assert set(slugify(first_name)) <= set("abcdefghijklmnopqrstuvwxyz0123456789_-")
    assert (slugify(first_name) == slugify(second_name)) == (first_name == second_name)
