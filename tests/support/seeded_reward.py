"""A script for ImageReward's environment. It writes seeded weights, and the package's scores of the test images."""

import json
import sys
from pathlib import Path

import torch
from ImageReward.ImageReward import ImageReward
from PIL import Image
from transformers import BertConfig

directory, cases = Path(sys.argv[1]), json.loads(sys.argv[2])
BertConfig(vocab_size=30524, add_cross_attention=True, num_hidden_layers=2).to_json_file(directory / "med.json")
torch.manual_seed(0)
network = ImageReward(str(directory / "med.json")).eval().requires_grad_(False)
# With the default initialisation every input gets the same score.
for name, parameter in network.named_parameters():
    if parameter.ndim == 1:
        parameter.add_(0.1 * torch.randn_like(parameter))
    elif name.startswith("mlp"):
        parameter.normal_(std=parameter.shape[1] ** -0.5)
torch.save(network.state_dict(), directory / "reward.pt")
scores = [network.score(prompt, Image.new("RGB", (40, 30), colour)) for prompt, colour in cases]
(directory / "expected.json").write_text(json.dumps(scores))
