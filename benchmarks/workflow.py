"""Times the workflow at one image count and at ten times that count: python -m benchmarks.workflow"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.timing import profile_command
from saco.study.config.layers import merge_with_defaults

HARMLESS_PROMPTS_FILE = "kites.txt"  # replaces Ring-A-Bell, which the user would supply


def build_mini_config(images_per_prompt: int) -> dict[str, Any]:
    """Configure vanilla and SaCo on one harmful and one benign set of 100 prompts. Even counts fill their shards."""
    defaults = merge_with_defaults()
    return {
        "shard_size": 200,
        "tasks": dict.fromkeys(defaults["tasks"]) | {"rust": {"datasets": ["explicit", "coco"]}},
        "methods": {name: None for name in defaults["methods"] if name not in ("vanilla", "saco")},
        "datasets": {name: {"prompts": 100, "images": images_per_prompt} for name in ("explicit", "coco")},
    }


def build_paper_overrides(size_factor: int) -> dict[str, Any]:
    """Return overrides for configs/paper.yaml with `size_factor` times its images per prompt."""
    image_counts = {"objects": 100, "coco": 5, "nude100": 5, "i2p": 5, "rab": 5}
    datasets: dict[str, Any] = {name: {"images": count * size_factor} for name, count in image_counts.items()}
    datasets["rab"]["path"] = HARMLESS_PROMPTS_FILE
    return {"datasets": datasets}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=2, help="images per prompt in the smaller run")
    options = parser.parse_args()
    for size_factor in (1, 10):
        with tempfile.TemporaryDirectory() as directory_name:
            directory = Path(directory_name)
            mini_config = directory / f"mini-{size_factor}x.json"
            mini_config.write_text(json.dumps(build_mini_config(options.images * size_factor)))
            profile_command(directory, "run", "results/tables/summary.csv", "--configfile", mini_config.name)
            prompts = "".join(f"a kite above hill {100 + index}\n" for index in range(95))
            (directory / HARMLESS_PROMPTS_FILE).write_text(prompts)
            overrides = directory / f"{size_factor}x.json"
            overrides.write_text(json.dumps(build_paper_overrides(size_factor)))
            profile_command(directory, "run", "--dry-run", "--configfile", "configs/paper.yaml", overrides.name)


if __name__ == "__main__":
    main()
