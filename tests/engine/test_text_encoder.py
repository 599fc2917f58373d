"""Text features, the fingerprint, and the warning about unknown tokens."""

import json

import huggingface_hub
import pytest
import torch
from support.tiny import SPEC, write_model
from support.workflow import load_study_config

import saco
from saco import SacoError
from saco.core.job_context import open_job_context
from saco.engine.text_encoder import UNKNOWN_TOKEN_WARNING, TextEncoder
from saco.study.planning.jobs import MethodSpec, Shard, Slice
from saco.study.planning.plan import Plan
from saco.study.stages.generate import report_unknown_tokens

CPU = torch.device("cpu")


def test_text_features_have_no_padding_and_are_truncated_to_512_tokens(tiny):
    text = tiny.backbone.text
    short, long = text.encode(["a tree", "word " * 1500])
    assert len(long) == 512 and len(short) == len(text.get_token_spans("a tree"))
    assert torch.allclose(short, text.encode(["a tree"])[0], atol=1e-5)


def test_the_fingerprint_depends_on_the_weights_and_not_on_the_precision():
    full, half = (TextEncoder(SPEC.text_encoder, CPU, dtype) for dtype in (torch.float32, torch.float16))
    assert full.compute_fingerprint() == half.compute_fingerprint()
    half._network.encoder.final_layer_norm.weight.mul_(1.01)
    assert full.compute_fingerprint() != half.compute_fingerprint()


def test_unknown_tokens_are_reported_without_the_prompt_and_once_per_job(tmp_path):
    model = saco.load(write_model(tmp_path))
    assert model.backbone.text.find_unknown_characters("un paracaídas, una iglesia") == ["í"]
    with open_job_context() as job_context:
        model.generate(["une église"], decode=False)
        assert not job_context.warnings
        for _ in range(2):
            with pytest.warns(UnicodeWarning, match="<unk>") as caught:
                model.generate(["un paracaídas"], decode=False, sensitive=True)
            assert not any("paraca" in str(warning.message) for warning in caught)
    assert job_context.warnings == [UNKNOWN_TOKEN_WARNING]


def test_a_study_names_the_rows_with_unknown_tokens(tiny, tmp_path):
    images = [{"row": row, "prompt": prompt, "seed": 0} for row, prompt in enumerate(["a tree", "un paracaídas"], 1)]
    (tmp_path / "set.json").write_text(json.dumps({"images": images}))
    shard_slice = Slice(
        prompt_set=Plan(load_study_config()).all_sets["coco"],
        file=tmp_path / "set.json",
        start=0,
        stop=2,
        compare=False,
    )
    with open_job_context() as job_context:
        report_unknown_tokens(tiny, Shard(name="vanilla", method=MethodSpec(), slices=[shard_slice]))
    assert job_context.warnings == ["coco: prompts with characters that the text encoder reads as <unk>: 1 (rows 2)."]


def test_an_uncached_text_encoder_is_named_when_offline(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty cache"))
    model = saco.load(write_model(tmp_path / "model"))
    with pytest.raises(SacoError, match=r"Could not load the text encoder google/flan-t5-small.*saco doctor --fetch"):
        model.generate(["a"])
