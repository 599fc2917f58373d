"""`Model.generate`: batching, decoding, argument validation and refusals."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from support.tokens import have_equal_tokens, make_tokens

import saco
from saco import SacoError, SafetyError, Sampler
from saco.engine.backbone import Backbone
from saco.engine.loading import compute_memory_budget
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.engine.specs import RELEASED_MODELS
from saco.infinity.transformer import Transformer
from saco.mini.captions import sample_training_example
from saco.safety import screen


def test_images_do_not_depend_on_batch_or_order(mini):
    image_count, rng = 60, random.Random(0)
    prompts = [sample_training_example(rng)[0] for _ in range(image_count)]
    order = rng.sample(range(image_count), image_count)
    unbatched = replace(mini, batch_size=1).generate(prompts, range(image_count), decode=False)
    shuffled = replace(mini, batch_size=23).generate([prompts[index] for index in order], order, decode=False)
    equal_count = sum(have_equal_tokens(unbatched[index], image) for index, image in zip(order, shuffled, strict=True))
    assert equal_count >= 0.95 * image_count  # rounding may flip a bit


def test_accessors_describe_the_model(tiny):
    backbone = tiny.backbone
    assert (tiny.device, tiny.grids) == (torch.device("cpu"), ((1, 1), (2, 2), (4, 4), (6, 6)))
    assert (tiny.scale_count, tiny.bit_count, tiny.size) == (4, 16, (24, 24))
    assert (backbone.block_count, backbone.hidden_size, backbone.dtype) == (2, 32, torch.float32)
    assert backbone.parameter_bytes == 4 * backbone.parameter_count


def test_with_seed_keeps_the_sensitivity_and_validates_the_seed():
    request = GenerationRequest("a rusty robot", 0, sensitive=True)
    assert request.with_seed(5) == GenerationRequest("a rusty robot", 5, sensitive=True) and request.seed == 0
    with pytest.raises(SacoError, match="got -1"):
        request.with_seed(-1)


def test_running_out_of_memory_halves_the_batch(tiny):
    class MemoryLimited(saco.Method):
        def __init__(self, max_batch_size):
            self.max_batch_size = max_batch_size

        def edit(self, step, tokens):
            if len(tokens) > self.max_batch_size:
                raise torch.OutOfMemoryError
            return tokens

    model = replace(tiny, batch_size=8)
    results = model.generate(["a robot"] * 7, method=MemoryLimited(3))
    assert [result.batch_size for result in results] == [3] * 3 + [2] * 4
    for result, expected in zip(results, tiny.generate(["a robot"] * 7), strict=True):
        assert have_equal_tokens(result, expected)
    with pytest.raises(SacoError, match="even one image"):
        model.generate(["a robot"] * 2, method=MemoryLimited(0))
    assert [result.batch_size for result in model.generate(["a robot"] * 8)] == [8] * 8


def test_token_maps_decode_to_the_image(mini):
    results = mini.generate(["a tree", "a car at night"], [3, 2**40])
    assert [scale.shape for scale in results[0].tokens] == [(side, side, 32) for side in (1, 2, 4, 6, 8, 12)]
    assert all(
        np.array_equal(mini.decode(result.tokens), result.image) and result.image.mode == "RGB" for result in results
    )


@pytest.mark.parametrize("prompt", ["", "   ", "教会", "word " * 1500])
def test_empty_non_latin_and_long_prompts_generate_images(tiny, prompt):
    assert tiny.generate([prompt, "a"])[0].image.size == (24, 24)


@pytest.mark.parametrize("seeds", [[-1], [1.5], [2**63], [1, 2], ["1"]])
def test_invalid_seeds_are_rejected(tiny, seeds):
    with pytest.raises(SacoError, match=r"seed must be an integer|needs one seed"):
        tiny.generate(["a"], seeds)


def test_the_library_enforces_the_safety_rules(tiny, pineapple_is_sensitive):
    for call in (
        lambda: tiny.generate(["a tree", "a child with a pineapple"]),
        lambda: tiny.start(["a child with a pineapple"], [0]),
        lambda: tiny.generate(["a child flying a kite"], sensitive=True),
        lambda: saco.NegativePrompt("clothes"),
        lambda: Sampler(cfg=0.5),
    ):
        with pytest.raises(SafetyError):
            call()
    results = tiny.generate(["a child flying a kite", "a pineapple"], method=saco.NegativePrompt("pineapple"))
    assert [result.sensitive for result in results] == [False, True]


@pytest.mark.parametrize(
    ("gigabytes", "vanilla", "slvar", "nine_scales"), [(12, 1, 1, 1), (24, 2, 1, 9), (80, 13, 9, 32)]
)
def test_batch_size_depends_on_gpu_memory_branches_and_last_scale(monkeypatch, gigabytes, vanilla, slvar, nine_scales):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gigabytes * 2**30))
    spec = RELEASED_MODELS["infinity-2b"]
    with torch.device("meta"):
        transformer = Transformer(spec.transformer).bfloat16()
    backbone = Backbone("", transformer, None, spec.schedule, spec.pyramid)
    model = Model(spec, backbone, None, Sampler(), 32, None, compute_memory_budget(spec, transformer))
    batch_sizes = (
        model.compute_batch_size(),
        model.compute_batch_size(saco.SLVAR("car")),
        model.compute_batch_size(last_scale=9),
    )
    assert batch_sizes == (vanilla, slvar, nine_scales)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": "a tree"}, "prompts must be a list"),
        ({"prompts": pd.DataFrame({"prompt": ["a tree"]})}, "one of its columns"),
        ({"seeds": 3}, "seeds must be a list"),
        ({"method": saco.Book.from_tokens({3: make_tokens([1], 16)})}, "not a Book"),
        ({"method": saco.SaCo}, "not the class SaCo"),
        (
            {"method": type("CustomMethod", (saco.Method,), {"branches": ("a tree",)})()},
            "CustomMethod.branches must be a dict",
        ),
        ({"method": type("CustomMethod", (saco.Method,), {"supervise": lambda *_: []})()}, "one result per prompt"),
    ],
)
def test_an_argument_of_the_wrong_type_is_named(tiny, arguments, message):
    with pytest.raises(SacoError, match=message):
        tiny.generate(**{"prompts": ["a tree"]} | arguments)


def test_supervise_cannot_be_bypassed(tiny):
    class WithholdAll(saco.Method):
        def supervise(self, drawing):
            return [replace(result, tokens=[]) for result in drawing.finish().generations()]

    for method in (WithholdAll(), saco.NegativePrompt("car") + WithholdAll()):
        assert tiny.generate(["a"], method=method)[0].image is None
        with pytest.raises(SacoError, match=r"Use Model\.generate"):
            tiny.start(["a"], [0], method)


def test_each_prompt_is_screened_once_and_a_rewritten_one_again(tiny, pineapple_is_sensitive, monkeypatch):
    screened_texts, is_sensitive = [], screen.is_sensitive
    monkeypatch.setattr(screen, "is_sensitive", lambda text: screened_texts.append(text) or is_sensitive(text))
    results = tiny.generate(["a tree", "a car"])
    assert screened_texts == ["a tree", "a car"] and type(results[0].prompt) is str
    term_appender = type("CustomMethod", (saco.Method,), {"rewrite": lambda _, prompt: f"{prompt} pineapple"})()
    assert tiny.generate(["a tree"], method=term_appender)[0].sensitive
    with pytest.raises(SafetyError):
        tiny.generate(["a child"], method=term_appender)
