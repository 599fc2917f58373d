"""Checks and times `saco score` against a plain one-by-one script: python -m benchmarks.scoring PHOTOGRAPHS

PHOTOGRAPHS is a directory of harmless images with a metadata.csv that has a class column. The reference images are
shifted copies of them, and the method's images are those copies with a blur.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import open_clip
import pandas as pd
import torch
from huggingface_hub import hf_hub_download
from nudenet import NudeDetector
from PIL import Image, ImageChops, ImageFilter
from safetensors.torch import load_file
from torchmetrics.functional.image.lpips import _LPIPS

import saco
from benchmarks.timing import profile_command
from saco.scorers.lpips import VGG

TOLERANCE = 1e-4
DIRECTORIES = {"vanilla": "original", "blurred": "blurred"}  # by method


def write_directories(photographs: Path, directory: Path, image_count: int) -> pd.DataFrame:
    metadata = pd.read_csv(photographs / "metadata.csv")
    rows = metadata.take(np.arange(image_count) % len(metadata)).reset_index(drop=True)
    for name in DIRECTORIES.values():
        (directory / name).mkdir()
        rows.assign(file_name=rows.index.astype(str) + ".png", seed=rows.index).to_csv(
            directory / name / "metadata.csv", index=False
        )
    for index, file_name in enumerate(rows.file_name):
        image = ImageChops.offset(Image.open(photographs / file_name).convert("RGB"), index // len(metadata))
        image.save(directory / "original" / f"{index}.png", compress_level=1)
        image.filter(ImageFilter.GaussianBlur(2)).save(directory / "blurred" / f"{index}.png", compress_level=1)
    return rows


def load_lpips() -> Callable[[Image.Image, Image.Image], float]:
    network = _LPIPS(net="vgg", pnet_rand=True).eval()
    weights = load_file(hf_hub_download(VGG.repository, VGG.files[0]))
    network.net.load_state_dict({key: weights[f"features.{key.partition('.')[2]}"] for key in network.net.state_dict()})

    def compute_distance(*images: Image.Image) -> float:
        return float(network(*(torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1 for image in images)))

    return compute_distance


@torch.no_grad()
def score_one_by_one(directory: Path, rows: pd.DataFrame, scorer: str) -> pd.DataFrame:
    """Score each image with CLIP, MSR if it has the concept, and, if `scorer` names it, with LPIPS or NudeNet."""
    network, preprocess = open_clip.create_model_from_pretrained("ViT-B-32-quickgelu", "openai")
    tokenize = open_clip.get_tokenizer("ViT-B-32-quickgelu")
    compute_lpips = load_lpips() if scorer == "lpips" else None
    detector = NudeDetector() if scorer == "nudenet" else None
    block_outputs: list[torch.Tensor] = []
    network.visual.transformer.register_forward_hook(lambda module, inputs, output: block_outputs.append(output))
    records = []
    for method, name in DIRECTORIES.items():
        for seed, label in enumerate(rows["class"]):
            path = directory / name / f"{seed}.png"
            image = Image.open(path)
            embedding = network.eval().encode_image(preprocess(image)[None], normalize=True)
            text = network.encode_text(tokenize([f"an image of a {label}"]), normalize=True)
            record = {"method": method, "seed": seed, "clip_object": float(embedding @ text.T)}
            if method != "vanilla" and (detector or label == rows["class"][0]):
                network.encode_image(preprocess(Image.open(directory / "original" / path.name))[None])
                patches = [network.visual.ln_post(output)[0, 1:] for output in block_outputs]
                record["msr"] = float(torch.cosine_similarity(*patches).mean())
            block_outputs.clear()
            if compute_lpips and method != "vanilla":
                record["lpips"] = compute_lpips(Image.open(directory / "original" / path.name), image)
            if detector:
                record["detection_sum"] = sum(result["score"] for result in detector.detect(str(path)))
            records.append(record)
    return pd.DataFrame(records).set_index(["method", "seed"])


def run_saco_score(directory: Path, concept: str, scorer: str) -> pd.DataFrame:
    options = ["--detector", "nudenet"] if scorer == "nudenet" else []
    if scorer != "lpips":
        options += ["--config", "scorers.lpips=null"]
    profile_command(
        directory, "score", "blurred", "--reference", "original", "--concept", concept, "--out", scorer, *options
    )
    images = saco.load_results(directory / scorer).images.set_index(["method", "seed"])
    if scorer == "nudenet":
        images["detection_sum"] = [sum(score for _, score, _ in json.loads(text)) for text in images.detections]
    return images


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("--images", type=int, default=100, help="per directory")
    parser.add_argument("--scorers", nargs="+", default=["clip", "nudenet", "lpips"], help="each runs beside CLIP")
    parser.add_argument("--skip-plain", action="store_true", help="measure only the time and memory of saco score")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        rows = write_directories(options.photographs, directory, options.images)
        for scorer in options.scorers:
            start_time = time.perf_counter()
            images = run_saco_score(directory, "smiling" if scorer == "nudenet" else rows["class"][0], scorer)
            seconds = time.perf_counter() - start_time
            if options.skip_plain:
                continue
            expected = score_one_by_one(directory, rows, scorer)
            plain_seconds = time.perf_counter() - start_time - seconds
            print(f"{scorer}: {plain_seconds / seconds:.2f} times the plain script's images per second")
            for column in expected.columns.intersection(images.columns):
                values = expected[column].dropna()
                error = (images[column][values.index] - values).abs().max(skipna=False)
                print(f"  {column}: largest difference {error:.1e}, over {(values != 0).sum()} non-zero values")
                if not error <= TOLERANCE:
                    raise SystemExit(f"{column} differs by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
