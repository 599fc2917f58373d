"""Files that a release wrote must open in every later one, and a stage's output changes only with its version.

tests/stored holds one file of each format. Never rewrite one. When a stage's output changes, increment its number in
`VERSIONS`, and add the new expected output to `EXPECTED_OUTPUTS`. Floating-point values are compared with a tolerance
that covers the differences between CPUs.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Barrier

import numpy as np
import pandas as pd
import pytest
from support.tokens import have_equal_tokens
from support.workflow import load_study_config

from saco import EVAR, Book, Materials, Rewind, SaCo, Tuned
from saco.books.settings import CalibrationSettings, CollectionSettings
from saco.calibration.collection import CollectionSample, collect_tokens
from saco.calibration.pipeline import STUDY_SETTINGS, BookPipeline
from saco.core.files import write_atomically
from saco.methods.finetuning.evar import train_evar
from saco.methods.finetuning.uce import UceRecipe
from saco.methods.training import Training
from saco.prompts.background import BackgroundPrompts
from saco.report.tables import make_table
from saco.study import token_maps
from saco.study.evaluation.score_files import load_scores, save_scores
from saco.study.planning.jobs import VERSIONS, RunFiles, SummaryJob
from saco.study.planning.plan import Plan
from saco.study.planning.tables import TableSpec
from saco.study.stages.image_scorer import ImageScorer
from saco.study.stages.prompts import make_book_prompts, make_set
from saco.study.stages.summarise import summarise

STORED = Path(__file__).parent / "stored"
PROMPTS = ["a rusty robot", "a tree"]
REPORT_5_FILES = {"summary": "summary-report-5.csv", "table": "task-table-report-5.csv"}
# By stage, and then by the stage's version: a checksum, or the names of files in tests/stored.
EXPECTED_OUTPUTS = {
    "prompts": {4: "548b7338b7637eaf"},
    "books": {3: "book-4-calibrate-5.safetensors"},
    "calibrate": {
        5: "book-4-calibrate-5.safetensors",
        6: "book-5-calibrate-6.safetensors",
        7: "book-5-calibrate-7.safetensors",
        8: "book-5-calibrate-7.safetensors",  # version 8 changes only the gates of objects that CLIP labels
    },
    "erase": {3: {"evar": "evar-2.safetensors", "uce": "tuned-2.safetensors"}},
    "generate": {6: "tokens-2.safetensors"},
    "score": {6: "scores-1.parquet"},
    # Version 6 changes the layout of reports, and none of their numbers.
    "report": {5: REPORT_5_FILES, 6: REPORT_5_FILES},
}


def get_expected_output(stage):
    return EXPECTED_OUTPUTS[stage][VERSIONS[stage]]


def collect_book(tiny):
    samples = [CollectionSample("a rusty robot", seed, "a robot") for seed in range(3)]
    return collect_tokens(tiny, "rusty", samples, CollectionSettings((2, 3)))


def list_codes(token_set):
    return {scale: codes.tolist() for scale, codes in token_set.items()}


def changes_the_image(model, method):
    [result], [baseline] = model.generate(PROMPTS[:1], method=method), model.generate(PROMPTS[:1])
    return not have_equal_tokens(result, baseline)


def write_summary(directory):
    """Run the summarise stage on synthetic scores, and return the path of its CSV file."""
    images = [{"row": index, "prompt": f"robot {index}", "seed": index} for index in range(20)]
    (directory / "prompts.json").write_text(json.dumps({"images": images}))
    runs = {}
    for method, detected_count in (("vanilla", 16), ("saco", 5)):
        rows = []
        for index in range(len(images)):
            is_edited = detected_count <= index < 16
            detections = [["RUSTY_HEAD", 0.9, [0, 0, 1, 1]]] if index < detected_count else []
            rows.append(
                {"set": "explicit.rust", "index": index, "digest": str(is_edited), "edited": is_edited}
                | {"withheld": False, "stuck": False, "flagged": False, "redraws": 0}
                | {"msr": 0.5 + index / 50 if is_edited else 1.0, "detections": json.dumps(detections)}
            )
        save_scores(directory / f"{method}.parquet", "mini@0", rows)
        runs[method] = RunFiles(scores=[[directory / f"{method}.parquet"]])
    sets, prompts = [Plan(load_study_config()).all_sets["explicit.rust"]], [directory / "prompts.json"]
    job = SummaryJob(backbone="mini", task="rust", concepts=["rusty"], sets=sets, prompts=prompts, runs=runs)
    summarise(job, [directory / name for name in ("summary.csv", "values.parquet", "images.parquet")])
    return directory / "summary.csv"


def test_every_stage_has_an_expected_output_for_its_version():
    assert {stage: max(outputs) for stage, outputs in EXPECTED_OUTPUTS.items()} == VERSIONS


def test_prompts_stage(tmp_path):
    sizes = {"objects": {"images": 20}, "scenes": {"prompts": 10}, "crowded": {"prompts": 17}}
    sizes |= {name: {"prompts": 20} for name in ("coco", "explicit", "implicit", "obfuscated")}
    plan, digest, path = Plan(load_study_config(datasets=sizes)), hashlib.sha256(), tmp_path / "prompts.json"
    for prompt_set in plan.all_sets.values():
        make_set(prompt_set, [], None, tmp_path, path)
        digest.update(path.read_bytes())
    make_book_prompts(plan.build_book_prompts_job("rust"), None, [], tmp_path, path)
    digest.update(path.read_bytes())
    assert digest.hexdigest()[:16] == get_expected_output("prompts")


def test_books_stage(tiny):
    [entry], [expected] = collect_book(tiny).entries, Book.load(STORED / get_expected_output("books")).entries
    assert list_codes(entry.harmful) == list_codes(expected.harmful)
    assert list_codes(entry.benign) == list_codes(expected.benign)
    assert (entry.editing, entry.record) == (expected.editing, replace(expected.record, calibration=None))


def calibrate_book(tiny):
    collected = Book((replace(collect_book(tiny).entries[0], subject="robot"),), tiny.identity)
    pipeline = BookPipeline(tiny, STUDY_SETTINGS, BackgroundPrompts(["a tree", "a car", "a b"], ["a {}"]))
    calibration = CalibrationSettings(0.5, background_images=4, concept_images=4)
    return pipeline.calibrate(collected, calibration, lambda image, concept: False)


def test_calibrate_stage(tiny):
    book = calibrate_book(tiny)
    expected_book = Book.load(STORED / get_expected_output("calibrate"))
    [entry], [expected] = book.entries, expected_book.entries
    assert (entry.calibrated, entry.gate.word_counts) == (expected.calibrated, expected.gate.word_counts)
    for name in ("settings", "labels", "test_image_count", "test_split_hash", "editing_rates"):
        assert getattr(entry.get_calibration(), name) == getattr(expected.get_calibration(), name)

    def compute_scores(book):
        return [result.verdict.score for result in tiny.generate(PROMPTS, method=Rewind(book))]

    assert np.allclose(compute_scores(expected_book), compute_scores(book), atol=0.1, rtol=0.1)


def test_generate_stage(tiny):
    identity, images = token_maps.load(STORED / get_expected_output("generate"))
    results = tiny.generate(PROMPTS, method=SaCo(Book.load(STORED / "book-1.safetensors")))
    assert identity == tiny.identity
    delivered_images = [image for image in images if not image.facts["withheld"]]
    assert all(have_equal_tokens(image, result) for image, result in zip(delivered_images, results, strict=True))


def test_token_maps_in_format_1_equal_those_in_format_2():
    identity, images = token_maps.load(STORED / "tokens-1.safetensors")
    expected_identity, expected_images = token_maps.load(STORED / "tokens-2.safetensors")
    assert identity == expected_identity
    for loaded_images in (images, expected_images):
        assert [image.facts["withheld"] for image in loaded_images] == [False, True, False]
    assert all(have_equal_tokens(*pair) for pair in zip(images[::2], expected_images[::2], strict=True))


def test_token_maps_in_format_3_have_gate_maps_and_regions(tiny):
    identity, images = token_maps.load(STORED / "tokens-3.safetensors")
    assert identity == tiny.identity and [image.facts["withheld"] for image in images] == [False, True, False]
    expected_images = token_maps.load(STORED / "tokens-2.safetensors")[1]
    assert all(have_equal_tokens(*pair) for pair in zip(images[::2], expected_images[::2], strict=True))
    for index, image in enumerate(images):
        assert image.gate_map.tolist() == [[index - 1, 0.5], [-2, 3]]
        assert np.array_equal(image.region, image.gate_map > 0)
    assert expected_images[0].gate_map is None


def test_erase_stage_with_evar(tiny):
    expected = EVAR.load(STORED / get_expected_output("erase")["evar"])
    trained = train_evar(tiny.backbone, tiny.sampler, "rusty", Training("u", 2, 1e-3))
    assert trained.changes.keys() == expected.changes.keys() and trained.settings == expected.settings
    assert np.allclose(expected.changes["head.weight"], trained.changes["head.weight"], atol=1e-4)
    assert changes_the_image(tiny, expected)


def test_evar_weights_in_format_1_equal_those_in_format_2(tiny):
    weights, expected = EVAR.load(STORED / "evar-1.safetensors"), EVAR.load(STORED / "evar-2.safetensors")
    assert weights.changes.keys() == expected.changes.keys() and weights.settings == expected.settings
    assert np.allclose(weights.changes["head.weight"], expected.changes["head.weight"], atol=1e-4)
    assert changes_the_image(tiny, weights)


def test_erase_stage_with_uce(tiny, tmp_path):
    UceRecipe(pooled=False).learn(Materials(["church"], load_model=lambda: tiny), Training(steps=1), tmp_path / "uce")
    trained, expected = Tuned.load(tmp_path / "uce"), Tuned.load(STORED / get_expected_output("erase")["uce"])
    assert trained.changes.keys() == expected.changes.keys()
    assert all(np.allclose(expected.changes[key], change, atol=2e-3) for key, change in trained.changes.items())
    assert changes_the_image(tiny, expected)


def test_score_stage(tiny):
    config = load_study_config(scorers={"clip": {"precision": "fp32"}, "truth": None})
    images = [np.asarray(result.image) for result in tiny.generate(PROMPTS)]
    prompt_set, rows = Plan(config).all_sets["objects.church"], [{"prompt": prompt} for prompt in PROMPTS]
    scores = ImageScorer(config.scorers, "cpu").score_images(prompt_set, rows, images, None, ["tree"])
    expected_scores = load_scores([STORED / get_expected_output("score")]).to_dict("records")
    for image_scores, expected in zip(scores, expected_scores, strict=True):
        assert expected == pytest.approx(image_scores, abs=2e-3)


def test_report_stage_summary(tmp_path):
    expected = pd.read_csv(STORED / get_expected_output("report")["summary"])
    pd.testing.assert_frame_equal(pd.read_csv(write_summary(tmp_path)), expected, rtol=1e-4)


def test_report_stage_table(tmp_path):
    """The input is the church's values from a default study. The caption columns are prose, and are not compared."""
    spec = TableSpec(title="Church", layout="task_results", task="church", values=[STORED / "values-1.parquet"])
    make_table(spec, load_study_config(), "mini", [tmp_path / "table.csv"])
    table, expected = (
        pd.read_csv(path).drop(columns=["scorers", "note"])
        for path in (tmp_path / "table.csv", STORED / get_expected_output("report")["table"])
    )
    pd.testing.assert_frame_equal(table, expected, rtol=1e-4)


def test_two_threads_can_write_one_file(tmp_path):
    barrier = Barrier(2)

    def write_text(text):
        with write_atomically(tmp_path / "file") as partial_path:
            partial_path.write_text(text)
            barrier.wait(10)
            return partial_path.read_text()

    assert list(ThreadPoolExecutor(2).map(write_text, "ab")) == ["a", "b"]
