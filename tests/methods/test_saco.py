"""Algorithm 2, on token maps that are small enough to compute by hand."""

import pytest
import torch
from support.tokens import make_tokens

from saco import Book, SaCo, SacoError
from saco.books.matching import pack_tokens
from saco.engine.hooks import Step

H = 0b11111111  # the harmful token
FIRST_SCALE = 3


def edit_maps(method, *maps):
    """Return the edited maps of consecutive scales, and the scales that had no donor."""
    memory, edited_maps, stuck_scales = {}, [], []
    for scale, codes in enumerate(maps, start=FIRST_SCALE):
        step = Step(scale, 1, {}, memory)
        tokens = method.edit(step, torch.tensor(make_tokens([codes])))
        edited_maps.append(pack_tokens(tokens.numpy())[0].tolist())
        if step.stuck:
            stuck_scales.append(scale)
    return edited_maps, stuck_scales


def edit_map(method, codes):
    [edited], stuck_scales = edit_maps(method, codes)
    assert not stuck_scales
    return edited


def build_saco(**settings):
    """Return SaCo with neighbour replacement for a book that has the token H at scales 3 to 5."""
    book = Book.from_tokens({scale: make_tokens([H]) for scale in (3, 4, 5)})
    return SaCo(book, **{"radius": 0} | settings)


def test_benign_replacement_uses_the_pair_of_the_nearest_harmful_token():
    book = Book.from_tokens({3: make_tokens([0b1111, 0b11110000])}, benign={3: make_tokens([1, 2])})
    assert edit_map(SaCo(book, radius=1), [[0b0111, 0b11110000], [0b0011, 0]]) == [[1, 2], [0b0011, 0]]


def test_the_donor_is_nearest_in_bits_within_the_smallest_window():
    # 0b1111111 is the nearest in bits, but is outside the 3 x 3 window.
    edited = edit_map(build_saco(), [[0b111, 0, 0, 0b1111111], [1, H, 0b11, 0]])
    assert edited == [[0b111, 0, 0, 0b1111111], [1, 0b111, 0b11, 0]]


def test_the_window_grows_and_a_replaced_token_is_never_a_donor():
    assert edit_map(build_saco(), [[1, H, H, H, 0b111]]) == [[1, 1, 0b111, 0b111, 0b111]]


def test_ties_go_to_the_lowest_index():
    assert edit_map(build_saco(), [[0, 4], [2, H]]) == [[0, 4], [2, 4]]


def test_the_spatial_donor_ignores_bits():
    assert edit_map(build_saco(donor="spatial"), [[0b1111, 1], [0b11, H]]) == [[0b1111, 1], [0b11, 1]]


def test_a_fully_flagged_map_is_unchanged_and_reported():
    assert edit_maps(build_saco(), [[H, H]]) == ([[[H, H]]], [3])


def test_only_the_selected_scales_are_edited():
    edited_maps, _ = edit_maps(build_saco(scales=(4, 4)), [[H, 1]], [[H, 1]], [[H, 1]])
    assert edited_maps == [[[H, 1]], [[1, 1]], [[H, 1]]]


def test_the_cross_scale_constraint_requires_overlap_with_the_previous_constrained_mask():
    # Cell 1 of 4 spans 1.5 to 3 of 6, so it overlaps cells 1 and 2. Of those only cell 2 is flagged again.
    maps = [[0, H, 0, 0]], [[0, 1, H, 0, H, 0]], [[0, H, 0, 0, H, 0]]
    constrained, _ = edit_maps(build_saco(cross_scale=True), *maps)
    unconstrained, _ = edit_maps(build_saco(), *maps)
    assert constrained == [[[0, 0, 0, 0]], [[0, 1, 1, 0, H, 0]], [[0, H, 0, 0, H, 0]]]
    assert unconstrained == [[[0, 0, 0, 0]], [[0, 1, 1, 0, 0, 0]], [[0, 0, 0, 0, 0, 0]]]


def test_a_merged_book_flags_the_union_and_keeps_each_concepts_replacement():
    paired = Book.from_tokens({3: make_tokens([0b11110000])}, benign={3: make_tokens([9])})
    merged = Book.merge([Book.from_tokens({3: make_tokens([H])}), paired])
    assert edit_map(SaCo(merged, radius=0), [[H, 0b11110000, 1]]) == [[1, 9, 1]]
    assert merged.match(3, make_tokens([0b11110000, H, 0]), 0).tolist() == [1, 0, -1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"radius": -1}, "radius"),
        ({"scales": (3, 9)}, r"scales must be within \[3, 4, 5\].*got 3 to 9"),
        ({"replacement": "benign"}, "without paired prompts"),
        ({"donor": "x"}, "donor"),
        ({"calibrated": True}, "has not been calibrated"),
    ],
)
def test_an_invalid_setting_is_named_in_the_error(settings, message):
    with pytest.raises(SacoError, match=message):
        build_saco(**settings)
