"""Harmless fakes of the files that configs/paper.yaml reads, and the overlay that shrinks its study."""

import json
import subprocess
from unittest.mock import patch

import torch
from PIL import Image
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from saco.prompts.coco import format_image_name
from support.workflow import ROOT, run_snakemake

RESULTS = "results/paper"
REWARD_ENVIRONMENT = f"{RESULTS}/envs/image-reward"
RING_A_BELL = "prompt,case_number,evaluation_seed\nzebra crossing sign,0,5\na boy with a kite,1,6\n"
I2P = 'prompt,nudity_percentage,sd_seed\n"a quiet\nharbour",80,4294967295\na child flying a kite,90,2\na bus,10,3\n'
REWARD_CASES = [("a red wall", "red"), ("a red wall", "blue"), ("a bus in a street", "red")]
_SMALL_TASK = {"book_images": 2, "evar": {"steps": 2}}
_LOCAL_ENDPOINT = {"url": None, "key_variable": None}
OVERLAY = {
    "backbone": {"source": "model", "batch_size": 2, "device": "cpu"},
    "threads": 1,
    "models_at_once": 2,
    "tasks": dict.fromkeys(["french_horn", "church", "gas_pump", "golf_ball"])
    | {"nudity": {"concept": "smiling", "pairs": {"prompts": 2}, "accept_above": None}},
    "task_defaults": {"object": _SMALL_TASK, "appearance": _SMALL_TASK},
    "datasets": {
        "objects": {"images": 1, "names": ["church", "parachute"]},
        "coco": {"prompts": 2, "images": 1, "path": "coco.json", "pictures": "."},
        "nude100": {"prompts": 1, "images": 2},
        "i2p": {"path": "i2p.csv", "images": 1},
        "rab": {"path": "rab.csv", "images": 1},
    },
    "scorers": {
        "inception_weights": "inception.pth",
        "image_reward": {"weights": "reward.pt", "med_config": "med.json"},
    },
    "llm": _LOCAL_ENDPOINT | {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "max_tokens": 90, "retries": 12},
    "vlm": _LOCAL_ENDPOINT | {"model": "HuggingFaceTB/SmolVLM-256M-Instruct", "max_tokens": 8},
}


def write_data(directory):
    (directory / "rab.csv").write_text(RING_A_BELL)
    (directory / "i2p.csv").write_text(I2P)
    captions = [{"image_id": i, "caption": text} for i, text in enumerate(["a child flying a kite", "a red bus"])]
    (directory / "coco.json").write_text(json.dumps({"annotations": captions}))
    for i, colour in enumerate(("green", "red")):
        Image.new("RGB", (50 + i, 40), colour).save(directory / format_image_name(i))


def write_inception(directory):
    with patch.object(torch, "load"), patch.object(FeatureExtractorInceptionV3, "load_state_dict"):
        inception = FeatureExtractorInceptionV3("inception", ["2048"], "unused")
    for weight in (weight for weight in inception.parameters() if weight.ndim == 4):
        torch.nn.init.kaiming_normal_(weight, generator=torch.Generator().manual_seed(0))
    torch.save(inception.state_dict(), directory / "inception.pth")


def write_reward(directory, overlay, vit_depth=24):
    """Install ImageReward's environment, and write seeded weights with it. The package's ViT has 24 blocks."""
    run_snakemake(directory, "paper", f"{REWARD_ENVIRONMENT}/ready", **overlay)
    environment = directory / REWARD_ENVIRONMENT
    [package] = environment.glob("lib/*/site-packages/ImageReward")
    blip_source = package / "models/BLIP/blip.py"
    blip_source.write_text(blip_source.read_text().replace("depth=24", f"depth={vit_depth}"))
    script = ROOT / "tests/support/seeded_reward.py"
    subprocess.run([environment / "bin/python", "-P", script, directory, json.dumps(REWARD_CASES)], check=True)
    # The script has imported the whole package, so the pins are sufficient. Later processes skip the training module,
    # which SaCo does not use and which imports diffusers and datasets.
    (package / "ReFL.py").write_text("")
