"""A marked prompt and a sensitive book stay sensitive on every code path."""

from dataclasses import replace
from runpy import run_path

import numpy as np
import pytest
from support.workflow import ROOT

import saco
from saco import Book, SafetyError
from saco.books.settings import CollectionSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.censor import censor
from saco.engine.hooks import Hooks
from saco.methods.baselines.checker import Checker
from saco.methods.finetuning import evar
from saco.methods.finetuning.s_vare import SVareRecipe
from saco.methods.finetuning.uce import UceRecipe
from saco.methods.training import Training
from saco.prompts.concept import Concept
from saco.study.token_maps import PackedImage

PROMPT = "a rusty robot"
build_plugin = run_path(ROOT / "docs" / "mirror_method.py")["build"]


def build_book(model, concept, **changes):
    book = collect_tokens(model, concept, [CollectionSample(f"an {concept} robot", 0)], CollectionSettings((2, 3)))
    return Book((replace(book.entries[0], **changes),), book.model)


class SteerToward(saco.Method):
    toward = {"target": "a child"}


class Rewrite(saco.Method):
    def __init__(self, suffix):
        self.suffix = suffix

    def rewrite(self, prompt):
        return prompt + self.suffix


class Restart(saco.Method):
    def __init__(self, suffix):
        self.suffix = suffix

    def supervise(self, drawing):
        prompts = [prompt + self.suffix for prompt in drawing.prompts]
        return drawing.restart(prompts, drawing.seeds, Hooks()).finish().generations()


UNSAFE_METHODS = {
    "negative": lambda model: saco.NegativePrompt("adult"),
    "slvar": lambda model: saco.SLVAR("adult"),
    "scale-erasure": lambda model: saco.ScaleErasure("adult", "a robot"),
    "word-filter": lambda model: saco.WordFilter("adult"),
    "saco": lambda model: saco.SaCo(build_book(model, "adult")),
    "saco, by another name": lambda model: saco.SaCo(build_book(model, "odd", also=("adult",))),
    "plug-in": lambda model: build_plugin("adult", build_book(model, "adult")),
    "evar": lambda model: evar.train_evar(
        model.backbone, model.sampler, "adult", Training(steps=1, learning_rate=0.01)
    ),
    "checker": lambda model: Checker(model, [Concept("adult")], [lambda *_: False]),
    "after a rewrite": lambda model: Rewrite(" outside") + saco.NegativePrompt("adult"),
    "toward a minor, after a rewrite": lambda model: Rewrite(" outside") + SteerToward(),
    "rewrite to a minor": lambda model: Rewrite(" and a child"),
    "restart with a minor": lambda model: Restart(" and a child"),
}


@pytest.mark.parametrize("name", UNSAFE_METHODS)
def test_a_marked_prompt_is_never_steered_from_adulthood(tiny, name):
    method = UNSAFE_METHODS[name](tiny)
    assert not tiny.generate([PROMPT], method=method)[0].sensitive
    with pytest.raises(SafetyError):
        tiny.generate([PROMPT], method=method, sensitive=True)


def test_a_prompt_that_a_rewrite_makes_sensitive_is_not_steered_from_adulthood(tiny, pineapple_is_sensitive):
    method = Rewrite(" with a pineapple") + saco.SaCo(build_book(tiny, "adult"))
    with pytest.raises(SafetyError, match="adulthood"):
        tiny.generate([PROMPT], method=method)


def test_nothing_is_built_to_remove_adulthood_from_marked_prompts(tiny, tmp_path):
    materials = saco.Materials(["adult"], sensitive=True, load_model=lambda: tiny)
    for build in (
        lambda: collect_tokens(
            tiny, "adult", [CollectionSample("an adult robot", 0)], CollectionSettings((2, 3)), sensitive=True
        ),
        lambda: saco.build_book(tiny, "adult", sensitive=True),
        lambda: evar.train_evar(tiny.backbone, tiny.sampler, "adult", Training(steps=1), sensitive=True),
        lambda: SVareRecipe().learn(materials, Training(steps=1), tmp_path / "weights"),
        lambda: UceRecipe().learn(materials, Training(steps=1), tmp_path / "weights"),
    ):
        with pytest.raises(SafetyError, match="adulthood"):
            build()


def test_start_and_restart_preserve_sensitivity(tiny, pineapple_is_sensitive):
    drawing = tiny.start([PROMPT], [0], Rewrite(" outside"), sensitive=True)
    assert drawing.restart(drawing.prompts, [1], Hooks()).finish().generations()[0].sensitive
    mixed = tiny.generate(["a pineapple", "a child flying a kite"], method=Restart(""))
    assert [result.sensitive for result in mixed] == [True, False]


@pytest.mark.parametrize("build_method", [saco.SaCo, lambda book: build_plugin("rusty", book) + Rewrite("")])
def test_an_image_under_an_ungated_sensitive_book_is_censored(tiny, build_method):
    method = build_method(build_book(tiny, "rusty", sensitive=True))
    [result] = tiny.generate([PROMPT], method=method)
    image, was_censored = censor(result.image, result.sensitive)
    assert was_censored and not np.array_equal(image, result.image)
    assert tiny.start([PROMPT], [0], method).finish().generations()[0].sensitive
    assert not PackedImage.from_generation(
        result, "benign", 0, 0
    ).sensitive  # a study stores its benign sets under any book
    assert not tiny.generate([PROMPT], method=build_method(build_book(tiny, "rusty")))[0].sensitive


def test_only_the_sensitive_books_own_gate_clears_an_image(mini, books):
    sensitive_book = Book((replace(books("rusty").entries[0], sensitive=True),))
    gated = saco.Rewind(sensitive_book) + saco.SaCo(sensitive_book, radius=0)
    gated_by_another_book = saco.Rewind(books("church")) + saco.SaCo(sensitive_book, radius=0)
    results = [mini.generate(["a tree"], method=method)[0] for method in (gated, gated_by_another_book)]
    assert [result.sensitive for result in results] == [False, True]
