"""Runs configs/paper.yaml at a released model's real size, on seeded weights and harmless prompts, on a CPU.

python tests/rehearse.py {infinity-125m,infinity-2b} DIRECTORY PROMPT_FILE

PROMPT_FILE has a `class` column with some rows of "church". It prints each rule's time and peak memory.
"""

import argparse
import json
from pathlib import Path

import pandas as pd
import torch
from support.paper_inputs import OVERLAY, RESULTS, write_data, write_inception, write_reward
from support.seeded import generate_seeded_weights
from support.workflow import ROOT, run_snakemake
from transformers import AutoTokenizer, T5Config, T5EncoderModel

from saco.engine.specs import RELEASED_MODELS
from saco.study.config.layers import merge_configs
from saco.study.execution.records import RecordStore

FLAN_T5_XL = T5Config(d_model=2048, d_ff=5120, num_layers=24, num_heads=32, feed_forward_proj="gated-gelu")
_SEVEN_SCALES = {
    "collection": {"scales": [3, 6], "refine_scale": 6},
    "editing": {"scales": [3, 6]},
    "calibration": {"budget": 0.4, "background_images": 6, "concept_images": 4},
}
_CHURCH = {"concept": "church", "twin": None, "question": "Is there a church?"}
STUDIES = {
    "infinity-125m": {
        "tasks": {"church": _CHURCH | {"datasets": ["user", "coco"]}, "parachute": None},
        "task_defaults": {"object": _SEVEN_SCALES, "appearance": _SEVEN_SCALES},
        "methods": {"word-filter": {"type": "word-filter"}, "rewind": {"type": "rewind"}},
    },
    "infinity-2b": {
        "backbone": {"batch_size": 1},
        "tasks": {
            "church": _CHURCH | {"datasets": ["user"]},
            "parachute": None,
            "nudity": None,
        },
        "methods": dict.fromkeys("negative slvar-weak slvar-medium slvar-strong slvar-max evar-u evar-a".split()),
    },
}


def write_model(directory, name):
    """Write seeded weights with the released file names and keys, including the training state in the VAE's file."""
    transformer, vae = RELEASED_MODELS[name].transformer_file, RELEASED_MODELS[name].vae_file

    def generate_weights(file):
        manifest = json.loads((ROOT / "tests/parity/manifests" / file).with_suffix(".json").read_text())
        return generate_seeded_weights(name, manifest)

    training_state = {"perceptual_model.net.slice1.0.weight": torch.zeros(64, 3, 3, 3)}
    torch.manual_seed(0)
    T5EncoderModel(FLAN_T5_XL).save_pretrained(directory / "text_encoder")
    AutoTokenizer.from_pretrained("google/flan-t5-small").save_pretrained(directory / "text_encoder")
    torch.save({"vae": generate_weights(vae) | training_state, "step": 1, "opt_vae": {"state": {}}}, directory / vae)
    torch.save(generate_weights(transformer), directory / transformer)


def summarize_jobs_by_rule(results):
    store = RecordStore(results)
    records = [store.read(name) for name in store.list_recorded_outputs(".")]
    jobs = pd.DataFrame([(r.rule, r.seconds, r.peak_bytes / 1e9) for r in records], columns=["rule", "seconds", "GB"])
    return jobs.groupby("rule").agg(jobs=("rule", "size"), seconds=("seconds", "sum"), GB=("GB", "max")).round(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=STUDIES)
    parser.add_argument("directory", type=Path)
    parser.add_argument("prompts", type=Path)
    arguments = parser.parse_args()
    directory = arguments.directory.absolute()
    overrides = {
        "backbone": {"source": arguments.model.replace("infinity", "seeded"), "precision": "bf16"},
        "models_at_once": 1,
        "datasets": {"user": {"source": "file", "path": str(arguments.prompts.absolute())}},
    }
    overlay = merge_configs(merge_configs(OVERLAY, overrides), STUDIES[arguments.model])
    if not (directory / "expected.json").exists():
        write_model(directory / overlay["backbone"]["source"], arguments.model)
        write_data(directory)
        write_inception(directory)
        write_reward(directory, overlay)
    print(run_snakemake(directory, "paper", **overlay))
    print(summarize_jobs_by_rule(directory / RESULTS))


if __name__ == "__main__":
    main()
