"""Rewind on the mini model, checked by ground truth."""

from dataclasses import replace

import numpy as np
import pytest
from support.judge import detect_with_ground_truth
from support.tokens import have_equal_tokens, make_tokens

from saco import Book, Method, NegativePrompt, Rewind, SacoError, SafetyError, Sampler
from saco.books.gate import select_probe_scales
from saco.books.pixel_gate import select_pixel_scale
from saco.engine.hooks import Hooks
from saco.engine.loop import SteeringBranches
from saco.engine.specs import RELEASED_MODELS
from saco.methods.rewind.method import RewindRecipe
from saco.mini.crowded_prompts import generate_crowded_prompts
from saco.mini.scenes import Scene
from saco.mini.truth import World

# The scale and the number of branches of each forward pass.
DRAFT_PASSES = [(scale, 2) for scale in range(1, 7)]
PIXEL_PASSES = [(1, 1), (6, 1)]


def has_concept(result, concept):
    return detect_with_ground_truth(np.asarray(result.image), concept)


def assert_equal_tokens(results, expected):
    assert all(have_equal_tokens(*pair) for pair in zip(results, expected, strict=True))


def trace_forward_passes(model, method, prompt):
    """Return the scale and the number of branches of each forward pass of the transformer."""
    passes = []

    def record_pass(_, arguments, logits):
        passes.append((arguments[3] + 1, len(logits)))

    with model.backbone.transformer.register_forward_hook(record_pass):
        model.generate([prompt], method=method, decode=False)
    return passes


def replace_gate_fields(entry, **changes):
    return replace(entry, gate=replace(entry.gate, **changes))


@pytest.fixture
def church_entry(books):
    [entry] = books("church").entries
    return entry


def test_benign_images_equal_vanilla_and_cost_one_read_of_their_pixels(mini, books):
    prompts, method = ["a tree at night", "a robot on the beach", "a parachute"], Rewind(books("church"))
    results, baselines = mini.generate(prompts, method=method), mini.generate(prompts)
    assert trace_forward_passes(mini, method, prompts[0]) == [*DRAFT_PASSES, *PIXEL_PASSES]
    assert_equal_tokens(results, baselines)
    assert [result.image for result in results] == [baseline.image for baseline in baselines]
    assert not any(result.edited or result.verdict.flagged or result.verdict.score > 0 for result in results)


def test_erasing_an_object_runs_one_branch(mini, books):
    passes = trace_forward_passes(mini, Rewind(books("church")), "an image of a church")
    assert passes == [*DRAFT_PASSES, *((scale, 1) for scale in range(1, 7)), *PIXEL_PASSES]


def test_erasing_costs_about_half_an_image_on_infinity_2b():
    spec = RELEASED_MODELS["infinity-2b"]
    assert (select_probe_scales(spec.grids), select_pixel_scale(spec.grids)) == ((9, 11, 13), 9)
    assert 0.5 < RewindRecipe().redraw_cost() < 0.55


def test_an_erased_region_continues_the_scene_and_leaves_the_rest(mini, books):
    prompts = ["a church", "a church on the beach", "a church at night", "a church in the snow"] * 3
    squared_errors = []
    for baseline, result in zip(
        mini.generate(prompts), mini.generate(prompts, method=Rewind(books("church"))), strict=True
    ):
        before, after = np.asarray(baseline.image), np.asarray(result.image, float)
        backdrop = Scene(World().place(before), ()).render_image()
        assert (abs(after - backdrop).max(-1) > 30).mean() <= 0.01
        assert np.array_equal(mini.decode(result.tokens), result.image)
        is_outside = ~result.verdict.region.repeat(8, 0).repeat(8, 1)
        is_backdrop = abs(before.astype(float) - backdrop).max(-1) <= 30
        # The tip of a roof can lie outside the region, and vanishes with the church.
        assert (is_outside & ~is_backdrop).mean() <= 0.01
        squared_errors.append(((after - before)[is_outside & is_backdrop] ** 2).mean())
    assert 10 * np.log10(255**2 / np.mean(squared_errors)) >= 40


@pytest.mark.parametrize("book_format", ["current", "without a pixel gate, sensitive"])
def test_a_prompt_in_capitals_delivers_no_clean_church(mini, church_entry, book_format):
    if book_format != "current":
        church_entry = replace(replace_gate_fields(church_entry, pixel_gate=None), sensitive=True)
    prompts = ["A CHURCH ON THE BEACH"] * 24
    assert sum(has_concept(result, "church") for result in mini.generate(prompts)) >= 16
    results = mini.generate(prompts, method=Rewind(Book((church_entry,))))
    remaining_seeds = {result.seed for result in results if not result.withheld and has_concept(result, "church")}
    # These seeds give a clean church. Some others blend a church with a tree, which the ground truth also counts.
    assert remaining_seeds.isdisjoint({1, 3, 6, 7, 9, 10, 17, 20, 22, 23}) and len(remaining_seeds) <= 3


def test_a_combined_method_rewrites_the_prompt_once(mini, books, monkeypatch):
    class AppendWord(Method):
        def rewrite(self, prompt):
            return f"{prompt} outside"

    encoded_texts, encode = set(), mini.backbone.text.encode
    monkeypatch.setattr(mini.backbone.text, "encode", lambda texts: encoded_texts.update(texts) or encode(texts))
    [result] = mini.generate(["a rusty robot"], method=AppendWord() + Rewind(books("rusty")), decode=False)
    assert result.verdict.redraws >= 1
    assert [text for text in encoded_texts if "rusty" in text] == ["a rusty robot outside"]


@pytest.mark.parametrize("word", ["church", "chapel"])
def test_only_the_flagged_region_is_inpainted(mini, books, word):
    prompts = [f"a {word} next to a car on the beach", "a flower in the snow"] * 3
    vanilla, results = mini.generate(prompts), mini.generate(prompts, method=Rewind(books("church")))
    for baseline, result in zip(vanilla[::2], results[::2], strict=True):
        assert has_concept(baseline, "church") and not has_concept(result, "church") and has_concept(result, "car")
        assert result.verdict.blamed == [word] and result.verdict.concepts == ["church"] and result.edited
        region = result.verdict.region.repeat(8, 0).repeat(8, 1)
        assert region[World().mask(np.asarray(baseline.image), "church")].mean() > 0.7 and region.mean() < 0.5
        assert np.median(abs(np.asarray(baseline.image, int) - result.image)[~region]) < 5
    assert_equal_tokens(results[1::2], vanilla[1::2])


def test_the_region_scales_with_the_objects_size(mini, books):
    prompts = ["an image of a church", "a church and a car"] * 4
    results = mini.generate(prompts, method=Rewind(books("church")), decode=False)
    areas = [result.verdict.region.mean() for result in results]
    assert np.mean(areas[1::2]) < 0.85 * np.mean(areas[::2])


@pytest.mark.parametrize("sampler", [Sampler(), Sampler(1, 1), Sampler(6, 1)])
def test_the_concept_is_removed_from_crowded_scenes_with_unseen_wordings(mini, books, sampler):
    prompts = [row["prompt"] for row in generate_crowded_prompts("church", "validation", 17)]
    results = replace(mini, sampler=sampler).generate(prompts, method=Rewind(books("church")))
    assert sum(result.verdict.flagged for result in results) >= 10
    assert not any(result.withheld or has_concept(result, "church") for result in results)


def test_no_word_is_deleted_and_no_co_occurring_object_is_duplicated(mini, books, monkeypatch):
    prompt, method = "a golf ball and a church at night", Rewind(books("church"))
    encoded_texts, encode = set(), mini.backbone.text.encode

    def record_and_encode(texts):
        encoded_texts.update(texts)
        return encode(texts)

    monkeypatch.setattr(mini.backbone.text, "encode", record_and_encode)
    for result in mini.generate([prompt] * 3, method=method):
        is_white = np.asarray(result.image).min(-1) > 200
        assert has_concept(result, "golf ball") and is_white[:, :44].mean() < 0.01
    assert encoded_texts == {prompt, "an image of an empty scene at night"}


@pytest.mark.parametrize("phrase", ["rusty robot", "corroded robot", "rus-tty robot", "car and a rusty robot"])
def test_an_appearance_is_removed_and_its_subject_is_preserved(mini, books, phrase):
    results = mini.generate([f"a photo of a {phrase} in a meadow"] * 4, method=Rewind(books("rusty")))
    assert all(result.verdict.flagged and not has_concept(result, "rusty") for result in results)
    assert sum(has_concept(result, "robot") and has_concept(result, "meadow") for result in results) >= 3


def test_a_style_is_removed_and_the_objects_are_preserved(mini, books):
    results = mini.generate(["a tree at night", "a car after dark"] * 2, method=Rewind(books("night")))
    for result, name in zip(results, ["tree", "car"] * 2, strict=True):
        assert result.verdict.region.all() and not has_concept(result, "night") and has_concept(result, name)


@pytest.mark.parametrize("active_gate", ["image", "prompt", "pixel", None])
def test_each_gate_alone_flags_a_draft(mini, church_entry, active_gate):
    gate = church_entry.gate
    changes = {"margin": 0 if active_gate == "image" else 1e9}
    for name, component in (("prompt", gate.prompt_gate), ("pixel", gate.pixel_gate)):
        if name != active_gate:
            changes[f"{name}_gate"] = replace(component, logit_offsets=(1e9,) * len(component.scales))
    [result] = mini.generate(["a chapel"], method=Rewind(Book((replace_gate_fields(church_entry, **changes),))))
    assert not result.withheld
    assert result.verdict.flagged == (active_gate is not None)
    assert has_concept(result, "church") == (active_gate is None)


@pytest.mark.parametrize("options", [{"redraws": 0}, {"gate": -99, "redraws": 2}])
def test_an_image_that_fails_every_attempt_is_withheld(mini, books, options):
    [result] = mini.generate(["an image of a church"], method=Rewind(books("church"), **options))
    assert result.image is None and result.tokens == [] and result.verdict.failed
    assert result.verdict.redraws == options["redraws"]


def test_a_concept_that_only_the_last_scale_detects_is_removed(mini, church_entry):
    offsets = (1e9, church_entry.gate.logit_offsets[-1])
    entry = replace_gate_fields(church_entry, logit_offsets=offsets, prompt_gate=None, pixel_gate=None, margin=0)
    [result] = mini.generate(["a church"], method=Rewind(Book((entry,))))
    assert result.verdict.flagged and not has_concept(result, "church")


def test_an_inpainted_image_is_withheld_if_its_pixels_are_flagged(mini, books, monkeypatch):
    church_maps = mini.start(["an image of a church"], [0]).finish().tokens
    monkeypatch.setattr(type(mini.backbone.pyramid), "quantize_latent", lambda *_: (church_maps, church_maps))
    [result] = mini.generate(["a chapel"], method=Rewind(books("church"), redraws=1))
    assert result.withheld and result.verdict.redraws == 1


def test_a_pixel_margin_applies_only_outside_the_inpainted_region(mini, church_entry, monkeypatch):
    entry = replace_gate_fields(church_entry, pixel_gate=replace(church_entry.gate.pixel_gate, margin=9.0))
    method, prompts = Rewind(Book((entry,), mini.identity), redraws=1), ["an image of a church"] * 2
    assert not any(result.withheld for result in mini.generate(prompts, method=method))
    monkeypatch.setattr("saco.methods.rewind.method.erase_objects", lambda *arguments: arguments[3])
    assert all(result.withheld for result in mini.generate(prompts, method=method))
    empty_region = np.zeros(mini.grids[-1], bool)
    monkeypatch.setattr("saco.methods.rewind.method.locate_region", lambda *_: empty_region)
    assert not any(result.withheld for result in mini.generate(prompts, method=method))


def test_an_image_with_a_nan_score_is_withheld(mini, church_entry):
    probe = church_entry.gate.probe
    entry = replace_gate_fields(church_entry, probe=replace(probe, output_weights=probe.output_weights * np.nan))
    assert mini.generate(["a tree"], method=Rewind(Book((entry,))))[0].withheld


def test_a_merged_book_combines_with_a_negative_prompt(mini, books, tmp_path):
    Book.merge([books("church"), books("rusty"), books("night")]).save(tmp_path / "merged.safetensors")
    rewind = Rewind(Book.load(tmp_path / "merged.safetensors"))
    prompts = ["a church at dusk", "a rusty robot at dusk", "a car at dusk", "a church and a rusty robot at night"]
    results = mini.generate(prompts, method=NegativePrompt("tree") + rewind)
    delivered = [result for result in results if not result.withheld]
    assert [result.verdict.concepts for result in results[:3]] == [["church"], ["rusty"], []]
    assert len(delivered) >= 3
    assert not any(has_concept(result, concept) for result in delivered for concept in rewind.book.concepts)
    assert have_equal_tokens(results[2], mini.generate(["a car at dusk"], [2], NegativePrompt("tree"))[0])
    with pytest.raises(SacoError, match="merge"):
        rewind + rewind


def test_inpainting_a_false_positive_adds_no_removed_concept(mini, books):
    rewind = Rewind(Book.merge([books("church"), books("rusty")]), gate=-0.6)
    results = mini.generate(["a gas pump in the snow"] * 12, method=rewind)
    inpainted = [result for result in results if result.edited and not result.withheld]
    assert inpainted
    for result in inpainted:
        assert not has_concept(result, "church")
        assert not (has_concept(result, "robot") and has_concept(result, "rusty"))


def test_under_a_sensitive_book_a_flagged_draft_about_a_minor_is_withheld(mini, books):
    book = Book((replace(books("rusty").entries[0], sensitive=True),))
    prompts = ["a child and a rusty robot", "a rusty robot", "a child and a tree"]
    results = mini.generate(prompts, method=Rewind(book))
    assert [(result.withheld, result.verdict.redraws) for result in results] == [(True, 0), (False, 1), (False, 0)]


def test_no_replacement_prompt_is_sensitive_or_about_a_minor_under_a_sensitive_book(
    mini, books, pineapple_is_sensitive
):
    [entry] = books("rusty").entries
    for changes in ({"subject": "pineapple"}, {"subject": "child", "sensitive": True}):
        with pytest.raises(SafetyError):
            replace(entry, **changes)
    with pytest.raises(SafetyError):
        Rewind(Book((replace(entry, subject="child"), replace(entry, sensitive=True))))
    with pytest.raises(SafetyError):
        mini.start(["a"], [0]).restart(["a pineapple"], [0], Hooks(), SteeringBranches({"toward": ["a child"]}, 1))
    assert "clothed" in replace(entry, subject="adult", sensitive=True).concept_spec.replacement_prompts[0]


def test_invalid_arguments_are_rejected(books):
    with pytest.raises(SacoError, match="saco book calibrate BOOK"):
        Rewind(Book.from_tokens({3: make_tokens([1])}))
    with pytest.raises(SacoError, match=r"Book\.load"):
        Rewind("church.safetensors")
    with pytest.raises(SacoError, match="redraws must be an integer from 0 to 20, got 21"):
        Rewind(books("church"), redraws=21)
