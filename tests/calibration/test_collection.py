"""Algorithm 1."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saco import SacoError, SafetyError
from saco.books.masks import resize_mask, select_top_fraction
from saco.books.matching import pack_tokens
from saco.books.settings import CollectionSettings
from saco.calibration.collection import CodeAccumulator, CollectionSample, collect_tokens, select_positions

HARMFUL, BENIGN = "a tall rusty robot", "a tall robot"
SCALE_3 = CollectionSettings((3, 3))


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 255)), min_size=1))
def test_a_duplicate_code_keeps_its_most_distant_benign_code(pairs):
    accumulator, expected = CodeAccumulator(), {}
    for pair in pairs:
        accumulator.add(*np.array([pair], np.uint64).T)
    for harmful, benign in sorted(pairs):
        if (harmful ^ benign).bit_count() > (harmful ^ expected.setdefault(harmful, benign)).bit_count():
            expected[harmful] = benign
    assert accumulator.deduplicate().T.tolist() == [list(pair) for pair in expected.items()]


def test_memory_depends_on_the_distinct_codes_and_not_on_the_image_count():
    accumulator, codes = CodeAccumulator(), np.arange(500, dtype=np.uint64)
    for _ in range(400):
        accumulator.add(codes, codes)
        assert sum(pairs.shape[1] for pairs in accumulator._pending_pairs) <= 4096


def test_a_book_pairs_both_images_at_the_positions_with_the_most_attention(tiny):
    [entry] = collect_tokens(
        tiny, "Rusty", [CollectionSample(HARMFUL, 5, BENIGN)], CollectionSettings((3, 3), 0.2)
    ).entries
    drawing = tiny.start([HARMFUL], [5])
    attention = [drawing.advance("probabilities") for _ in range(3)][-1].attention.mean(0)[0]
    positions = (
        attention[..., tiny.backbone.text.find_phrase_tokens(HARMFUL, "rusty")].sum(-1).flatten().topk(3).indices
    )
    results = tiny.generate([HARMFUL, BENIGN], [5, 5])
    harmful, benign = (pack_tokens(result.tokens[2]).ravel()[positions] for result in results)
    assert set(zip(entry.harmful[3], entry.benign[3], strict=True)) == set(zip(harmful, benign, strict=True))


def test_the_scores_setting_reads_the_first_text_token_before_the_softmax(tiny):
    token_indices = tiny.backbone.text.find_phrase_tokens(HARMFUL, "rusty")
    drawing = tiny.start([HARMFUL], [5])
    scores = [drawing.advance("scores") for _ in range(3)][-1].attention.mean(0).numpy()
    assert len(token_indices) > 1 and not np.allclose(scores.sum(-1), 1)
    masks = select_positions(tiny.start([HARMFUL], [5]), "rusty", CollectionSettings((3, 3), 0.35, "scores"))
    assert np.array_equal(masks[3], select_top_fraction(scores[..., token_indices[0]], 0.35))


def test_refinement_intersects_each_selection_with_the_refine_scale(tiny):
    def select_masks(settings):
        return select_positions(tiny.start([HARMFUL] * 8, range(8)), "rusty", settings)

    unrefined = select_masks(CollectionSettings((3, 4), 0.1))
    refined = select_masks(CollectionSettings((3, 3), 0.1, refine_scale=4))
    assert list(refined) == [3] and refined[3].sum() < unrefined[3].sum()
    assert np.array_equal(refined[3], unrefined[3] & resize_mask(unrefined[4], (4, 4)))


def test_only_accepted_samples_are_collected(tiny):
    samples, decisions = [CollectionSample(HARMFUL, seed) for seed in range(3)], iter([False, True, False])
    [entry] = collect_tokens(tiny, "rusty", samples, SCALE_3, accept=lambda image: next(decisions)).entries
    [expected] = collect_tokens(tiny, "rusty", samples[1:2], SCALE_3).entries
    assert np.array_equal(entry.harmful[3], expected.harmful[3])
    assert (entry.record.sample_count, entry.record.accepted_sample_count) == (3, 1)
    with pytest.raises(SacoError, match="None of the 3"):
        collect_tokens(tiny, "rusty", samples, SCALE_3, accept=lambda image: False)


def test_collection_stops_at_its_last_scale(tiny):
    scales = []
    with tiny.backbone.transformer.register_forward_pre_hook(lambda _, arguments: scales.append(arguments[3] + 1)):
        collect_tokens(tiny, "rusty", [CollectionSample(HARMFUL, 0, BENIGN)], CollectionSettings((2, 3)))
    assert scales == [1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize(
    ("concept", "sample", "error", "message"),
    [
        ("rusty", CollectionSample(BENIGN, 0, HARMFUL), SafetyError, "reversed"),
        ("tall", CollectionSample("a tall robot", 0, "a pineapple robot"), SafetyError, "reversed"),
        ("coat", CollectionSample("a coat", 0), SafetyError, "clothing"),
        ("pineapple", CollectionSample("a child with a pineapple", 0), SafetyError, "minor"),
        ("rust", CollectionSample(HARMFUL, 0), SacoError, "does not contain the concept"),
    ],
)
def test_invalid_samples_are_refused(tiny, pineapple_is_sensitive, concept, sample, error, message):
    with pytest.raises(error, match=message):
        collect_tokens(tiny, concept, [sample], SCALE_3)
