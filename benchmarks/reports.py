"""Times planning, the summary, the comparisons and export on random scores, at two sizes a factor of ten apart."""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

import saco
from benchmarks.timing import measure_seconds
from saco.report.export import export_images
from saco.report.method_comparison import compare_methods
from saco.study.config.layers import merge_with_defaults
from saco.study.config.study import validate_config
from saco.study.evaluation.score_files import save_scores
from saco.study.planning.plan import Plan
from saco.study.stages.prompts import make_set
from saco.study.stages.summarise import summarise
from saco.study.token_maps import PackedImage, save_token_maps

TASK = "church"
SCORE_COLUMNS = ("clip_object", "clip_rival", "clip", "msr", "rest")


def build_plan(results_directory: Path, images_per_prompt: int) -> Plan:
    datasets = {name: {"images": images_per_prompt} for name in ("objects", "scenes", "crowded", "coco")}
    return Plan(validate_config(merge_with_defaults({"results_dir": results_directory, "datasets": datasets})))


def write_fake_results(plan: Plan, template: PackedImage, model_identity: str) -> None:
    """Write the prompt sets of `TASK`, and fill its shards with copies of `template` that have random scores."""
    rng = np.random.default_rng(0)
    for prompt_set in plan.sets[TASK]:
        make_set(prompt_set, [], None, plan.cache, plan.get_prompts_path(prompt_set.name))
    for method in plan.get_task_methods(TASK):
        for shard in plan.runs[TASK, method]:
            images, rows = [], []
            for shard_slice in shard.slices:
                for index in range(shard_slice.start, shard_slice.stop):
                    metadata = template.facts | {"set": shard_slice.prompt_set.name, "index": index, "row": index}
                    images.append(replace(template, facts=metadata))
                    rows.append(metadata | {column: rng.uniform(0.2, 0.3) for column in SCORE_COLUMNS})
            save_token_maps(plan.get_tokens_path(shard.name), model_identity, images)
            save_scores(plan.get_scores_path(shard.name), model_identity, rows)


def time_stages(directory: Path, images_per_prompt: int) -> dict[str, float]:
    """Return the seconds of each stage, for a study in `directory`."""
    model = saco.load("mini")
    plan = build_plan(directory, images_per_prompt)
    [generation] = model.generate(["a tree"])
    write_fake_results(plan, PackedImage.from_generation(generation, "", 0, 0), model.identity)
    values_path = plan.get_values_path(TASK)
    summary_paths = [plan.get_summary_path(TASK), values_path, plan.get_image_list_path(TASK)]
    stages = {
        "planning": lambda: build_plan(directory, images_per_prompt).shards,
        "summary": lambda: summarise(plan.build_summary_job(TASK, "summaries"), summary_paths),
        "comparisons": lambda: compare_methods([values_path], [values_path], [], directory / "comparisons.csv"),
        "export": lambda: export_images(directory, TASK, "saco", False, directory / "exported"),
    }
    return {name: measure_seconds(run_stage) for name, run_stage in stages.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4, help="images per prompt in the smaller run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        small_seconds = time_stages(Path(directory, "small"), options.images)
        large_seconds = time_stages(Path(directory, "large"), 10 * options.images)
    for stage, seconds in small_seconds.items():
        print(f"{stage}: {seconds:.2f} s, {large_seconds[stage]:.2f} s, {large_seconds[stage] / seconds:.1f} times")


if __name__ == "__main__":
    main()
