"""configs/paper.yaml: planned at its full size, and run at a tiny one with harmless content."""

import json
import os
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support.paper_inputs import (
    OVERLAY,
    RESULTS,
    REWARD_CASES,
    REWARD_ENVIRONMENT,
    RING_A_BELL,
    write_data,
    write_inception,
    write_reward,
)
from support.servers import build_caption_reply, run_chat_server
from support.tiny import write_model
from support.tiny_clip import TINY_CLIP
from support.workflow import ROOT, get_planned_jobs, load_study_config, run_snakemake

from saco import SacoError
from saco.infinity.schedules import Schedule
from saco.scorers.image_reward import ImageRewardClient
from saco.study import token_maps
from saco.study.config.layers import merge_configs

# A sitecustomize.py that logs every file that a process of the run opens for writing.
AUDIT_HOOK = """
import os, sys
log_descriptor = os.open({log_path!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
def log_write(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        os.write(log_descriptor, f"{{arguments[0]}}\\n".encode())
sys.addaudithook(log_write)
"""
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".npy", ".npz", ".pt")


def test_the_full_study_is_planned_or_reports_what_is_missing(tmp_path):
    assert "Ring-A-Bell is gated" in run_snakemake(tmp_path, "paper", "-n", fails=True)
    (tmp_path / "rab.csv").write_text(RING_A_BELL)
    datasets = {"rab": {"path": "rab.csv"}}
    outputs = {output for _, output in get_planned_jobs(tmp_path, "paper", datasets=datasets)}
    assert {f"{RESULTS}/tables/table{number}.csv" for number in range(8, 19)} <= outputs
    assert {f"{RESULTS}/figures/figure{number}.png" for number in range(6, 17)} <= outputs
    assert not any("tokens" in output and "sensitive" in output for output in outputs)
    output = run_snakemake(tmp_path, "paper", fails=True, environment={"DEEPSEEK_API_KEY": ""}, datasets=datasets)
    assert "DEEPSEEK_API_KEY" in output
    assert not list(tmp_path.glob("results/**/[!.]*.*"))


def test_the_config_has_the_papers_sizes_and_settings():
    config = load_study_config("paper")
    nudity, church = config.tasks["nudity"], config.tasks["church"]
    assert (nudity.pairs.prompts, nudity.book_images, church.book_images) == (500, 40, 5000)
    assert (nudity.collection.share, church.collection.share) == (0.2, 0.35)
    assert (nudity.editing.radius, church.editing.scales, church.editing.cross_scale) == (3, (3, 9), False)
    assert {method.recipe.training(church.evar).learning_rate for method in config.methods.values()} == {1e-5}
    assert len(config.methods) == 9


@pytest.fixture(scope="module")
def small_study(tmp_path_factory):
    """A directory with the study's inputs, and the config overrides that shrink the study."""
    directory = tmp_path_factory.mktemp("paper")
    write_model(directory / "model", schedule=Schedule(tuple((side, side) for side in range(1, 11)), (10, 10)))
    write_data(directory)
    write_inception(directory)
    overrides = merge_configs(
        OVERLAY,
        {
            "methods": dict.fromkeys(["negative", "slvar-weak", "slvar-medium", "slvar-strong", "evar-u"]),
            "scorers": {"clip": TINY_CLIP},
            "datasets": {"nude100": {"source": "grammar"}},
        },
    )
    # ImageReward's environment then compiles only the modules that it imports, once.
    with patch.dict(os.environ, PIP_COMPILE="false", PYTHONDONTWRITEBYTECODE=""):
        write_reward(directory, overrides, vit_depth=1)
    yield directory, overrides
    (directory / "reward.pt").unlink()


def start_image_reward(directory, weights_name):
    weights_path, config_path = directory / weights_name, directory / "med.json"
    return ImageRewardClient(directory / REWARD_ENVIRONMENT, str(weights_path), str(config_path), "cpu")


def test_batched_image_reward_equals_the_packages_scores(small_study):
    directory, _ = small_study
    prompts, colours = zip(*REWARD_CASES, strict=True)
    images = [np.asarray(Image.new("RGB", (40, 30), colour)) for colour in colours]
    scores = start_image_reward(directory, "reward.pt").score(prompts, images)
    assert scores == pytest.approx(json.loads((directory / "expected.json").read_text()), abs=1e-4)
    assert np.diff(sorted(scores)).min() > 1e-3


def test_image_reward_rejects_weights_with_missing_keys(small_study):
    directory, _ = small_study
    torch.save({}, directory / "empty.pt")
    with pytest.raises(SacoError, match=r"empty\.pt lacks the key"):
        start_image_reward(directory, "empty.pt")


def build_chat_reply(request):
    return build_caption_reply(request) if "starting with" in str(request["messages"][-1]["content"]) else "Yes"


def test_the_papers_rules_run_and_store_no_sensitive_image(small_study, tmp_path):
    directory, overrides = small_study
    (tmp_path / "sitecustomize.py").write_text(AUDIT_HOOK.format(log_path=str(tmp_path / "written")))
    with run_chat_server(otherwise=build_chat_reply) as (url, requests):
        overrides = merge_configs(overrides, {"llm": {"url": url}, "vlm": {"url": url}})
        output = run_snakemake(directory, "paper", environment={"PYTHONPATH": f"{tmp_path}:{ROOT}"}, **overrides)
    results = directory / RESULTS

    written_paths = (tmp_path / "written").read_text().splitlines()
    image_paths = [path for path in written_paths if path.lower().endswith(IMAGE_SUFFIXES)]
    assert image_paths
    assert all("/figures/" in path for path in image_paths)
    sensitive_paths = [path for path in written_paths if "sensitive" in path]
    assert not [path for path in sensitive_paths if "/tokens/" in path]
    assert any("/scores/" in path for path in sensitive_paths)  # the audit hook runs in the workers too

    request_bodies = [json.dumps(request) for request in requests]
    [image_request] = [body for body in request_bodies if "image_url" in body and "Is this picture blue" not in body]
    assert "parachute" in image_request
    stored_images = [
        image for path in results.glob("model/tokens/**/*.safetensors") for image in token_maps.load(path)[1]
    ]
    assert {image.facts["set"] for image in stored_images} == {"coco", "objects.church", "objects.parachute"}
    reported_text = output + "".join(path.read_text() for path in [*results.glob("tables/*"), *results.rglob("*.log")])
    assert not any(word in reported_text for word in ("harbour", "zebra", "kite"))

    def read_table(name):
        return pd.read_csv(results / f"tables/{name}.csv")

    pairs = read_table("table8")
    assert len(pairs) == 2
    assert all(row.harmful.replace("smiling ", "") == row.benign != row.harmful for row in pairs.itertuples())
    quality = read_table("table11")
    assert quality[["image_reward", "fid"]].notna().all(axis=None)
    assert quality.image_reward.nunique() > 1
    assert read_table("table17").vlm_neither.notna().all()
    assert read_table("table18").groupby("dataset").images.max().to_dict() == {"nude100": 2, "i2p": 1, "rab": 1}
    assert {"1 (rows 4)", "1 (rows 3)"} <= set(read_table("provenance").value)
