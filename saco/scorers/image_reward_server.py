"""The subprocess of image_reward.py. It runs as a script in the environment of envs/image-reward.txt, without SaCo.

It reads pickled requests from stdin and writes pickled replies to stdout. The first request has the arguments of
`load_network`, and its reply is None or an error message. Each later one has prompts and images, and returns scores.
"""

import os
import pickle
import sys
from typing import Any

HUB_REPOSITORY = "THUDM/ImageReward"
WEIGHTS_FILE = "ImageReward.pt"
CONFIG_FILE = "med_config.json"
BATCH_SIZE = 8
RawImage = tuple[tuple[int, int], bytes]  # (width, height) and RGB bytes


def load_network(weights: str | None, med_config: str | None, device: str) -> Any:
    import torch
    from huggingface_hub import hf_hub_download
    from ImageReward.ImageReward import ImageReward

    weights = weights or hf_hub_download(HUB_REPOSITORY, WEIGHTS_FILE)
    network = ImageReward(med_config or hf_hub_download(HUB_REPOSITORY, CONFIG_FILE), device)
    # The package's load() ignores missing keys, and would score with random weights.
    report = network.load_state_dict(
        torch.load(weights, "cpu", weights_only=True, mmap=True), strict=False, assign=True
    )
    for problem, keys in (("lacks the", report.missing_keys), ("has the unknown", report.unexpected_keys)):
        for key in keys:
            if not key.endswith("position_ids"):
                raise ValueError(f"{weights} {problem} key {key}.")
    return network.to(device, torch.float32).eval().requires_grad_(False)


def score_batch(network: Any, prompts: list[str], images: list[RawImage]) -> list[float]:
    import torch
    from PIL import Image

    text = network.blip.tokenizer(prompts, padding="max_length", truncation=True, max_length=35, return_tensors="pt")
    pixels = torch.stack([network.preprocess(Image.frombytes("RGB", size, data)) for size, data in images])
    inputs = (tensor.to(network.device) for tensor in (text.input_ids, text.attention_mask, pixels))
    return network.score_gard(*inputs).flatten().tolist()


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # the package prints to stdout, which would corrupt the replies
    try:
        network = load_network(*pickle.load(sys.stdin.buffer))
        if str(network.device) != "cpu":
            # PyTorch's allocator retains this batch's GPU memory, which reserves it for later batches.
            score_batch(network, ["a warm-up"] * BATCH_SIZE, [((1, 1), bytes(3))] * BATCH_SIZE)
    except Exception as error:
        replies.write(pickle.dumps(f"ImageReward did not load: {error}"))
        raise
    replies.write(pickle.dumps(None))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        prompts, images = pickle.load(sys.stdin.buffer)
        scores = []
        for start in range(0, len(prompts), BATCH_SIZE):
            scores += score_batch(network, prompts[start : start + BATCH_SIZE], images[start : start + BATCH_SIZE])
        replies.write(pickle.dumps(scores))


if __name__ == "__main__":
    main()
