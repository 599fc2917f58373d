"""The code paths that only a GPU takes, on a fake GPU or the meta device."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.fake_gpu import FAKE_DEVICE, fake_gpu
from support.memory import TensorMemoryTracker
from support.tokens import have_equal_tokens
from support.workflow import load_study_config

import saco
from saco import SacoError
from saco.books.settings import CalibrationSettings, CollectionSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.engine.backbone import Backbone
from saco.engine.cost import estimate_bytes_per_image
from saco.engine.loop import Drawing
from saco.engine.model import Model
from saco.engine.request import GenerationRequest
from saco.engine.specs import RELEASED_MODELS
from saco.infinity.checkpoints import assign_transformer_weights, assign_vae_weights
from saco.infinity.transformer import Transformer
from saco.infinity.vae import Vae
from saco.methods.finetuning import evar
from saco.methods.training import Training
from saco.prompts.background import BackgroundPrompts
from saco.study.planning.plan import Plan
from saco.study.stages import check
from saco.study.stages.image_scorer import ImageScorer

ONLY_CHURCH = dict.fromkeys(["french_horn", "golf_ball", "parachute", "gas_pump", "rust"])
PROMPTS = ["a rusty robot", "a tree"]


def generate_with_every_method(model):
    samples = [CollectionSample("a rusty robot", seed, "a robot") for seed in range(3)]
    calibration = CalibrationSettings(0.5, background_images=4, concept_images=4)
    background = BackgroundPrompts(["a tree", "a car", "a robot"], ["a {}"])
    book = collect_tokens(model, "rusty", samples, CollectionSettings((3, 5)), accept=lambda image: image.any())
    book = saco.Book((replace(book.entries[0], subject="robot"),))
    book = BookPipeline(replace(model, batch_size=4), STUDY_SETTINGS, background).calibrate(book, calibration)
    methods = [
        None,
        saco.SaCo(book, radius=7),
        saco.SaCo(book, radius=7, replacement="neighbour") + saco.SLVAR("rusty") + saco.NegativePrompt("rusty"),
        saco.Rewind(book),
        saco.ScaleErasure("rusty", "a robot"),
    ]
    results = [result for method in methods for result in model.generate(PROMPTS, method=method)]
    return [*results, *model.generate(["a tree on a hill, " * 8])]


def test_every_method_generates_the_same_tokens_on_gpu_and_cpu(mini):
    with fake_gpu() as called_functions:
        gpu_results = generate_with_every_method(saco.load("mini", device="cuda", precision="fp32"))
    cpu_results = generate_with_every_method(mini)
    assert "_addmm_activation" in called_functions and cpu_results[6].verdict.redraws
    assert sum(map(have_equal_tokens, cpu_results, gpu_results)) >= len(cpu_results) - 1  # rounding may flip a bit


def test_bf16_trains_generates_and_scores_on_a_gpu():
    config = load_study_config(scorers={"truth": None})
    with fake_gpu() as called_functions:
        model = saco.load("mini", device="cuda")
        erased = evar.train_evar(model.backbone, model.sampler, "church", Training("a", 3, 1e-3))
        results = [model.generate(["an image of a church"], method=method)[0] for method in (None, erased)]
        scorer, images = ImageScorer(config.scorers, "cuda"), [np.asarray(result.image) for result in results]
        baselines = scorer.get_baselines("vanilla", lambda: images[:1] * 2)
        church, rows = Plan(config).all_sets["objects.church"], [{"prompt": "a church"}] * 2
        vanilla, other = scorer.score_images(church, rows, images, baselines, ["tree"])
    assert "bmm" in called_functions and vanilla["clip_object"] > 0.25
    assert vanilla["msr"] == pytest.approx(1, abs=1e-3) and other["msr"] < 0.999


def test_the_fake_gpu_rejects_tensors_on_the_wrong_device():
    with fake_gpu():
        gpu_tensor = torch.ones(2, device="cuda")
        for invalid_operation in (
            lambda: gpu_tensor + torch.ones(2),
            gpu_tensor.numpy,
            lambda: torch.ones(2)[gpu_tensor.bool()],
        ):
            with pytest.raises(AssertionError, match="GPU"):
                invalid_operation()
        assert (gpu_tensor.cpu() + torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("text_tokens", [64, 512])
def test_peak_memory_of_one_2b_image_is_within_the_estimate_and_12_gb(text_tokens):
    spec, device = RELEASED_MODELS["infinity-2b"], torch.device("meta")
    with device:
        transformer, vae = Transformer(spec.transformer), Vae(spec.vae)
    assign_transformer_weights(transformer, transformer.state_dict(), device, torch.bfloat16)
    assign_vae_weights(vae, vae.state_dict(), device, torch.bfloat16)
    text = SimpleNamespace(encode=lambda prompts: [torch.empty(text_tokens, 2048, device=device)])
    with TensorMemoryTracker() as tracker, torch.inference_mode():
        weights = sum(weight.detach().nbytes for network in (transformer, vae) for weight in network.parameters())
        drawing = Drawing(
            Backbone("", transformer, text, spec.schedule, spec.pyramid), [GenerationRequest("a", 0)], saco.Sampler()
        )
        vae.decode(drawing.finish().features)
    assert (
        0.8 < (tracker.peak_bytes - weights) / estimate_bytes_per_image(spec, 2, branches=2) <= 1
        and tracker.peak_bytes < 12e9
    )


@pytest.mark.parametrize(
    ("gigabytes", "failing_workload"), [(8, "Generating one image"), (40, "Training evar-a for church"), (80, None)]
)
def test_a_gpu_with_too_little_memory_fails_the_preflight_check(monkeypatch, gigabytes, failing_workload):
    spec = RELEASED_MODELS["infinity-2b"]
    requirements = Plan(load_study_config(methods={"evar-u": None}, tasks=ONLY_CHURCH)).build_requirements()
    with torch.device("meta"):
        transformer = Transformer(spec.transformer).bfloat16()
    monkeypatch.setattr(Transformer, "device", FAKE_DEVICE)
    model = Model(spec, Backbone("", transformer, None, spec.schedule, spec.pyramid), None, saco.Sampler(), 1, None)
    monkeypatch.setattr(check, "load_model", lambda _: model)
    monkeypatch.setattr(check, "get_total_memory", lambda _: gigabytes * 2**30)
    check_memory = dict(check.list_checks(requirements, [], None))["the GPU's memory"]
    if failing_workload is None:
        check_memory()
    else:
        with pytest.raises(SacoError, match=f"{failing_workload} needs a GPU with about"):
            check_memory()
