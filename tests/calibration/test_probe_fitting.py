"""Fitting a probe to synthetic cells, whose concept and style are known directions."""

import pytest
import torch

from saco.books.gate import ProbeBank
from saco.calibration import probe_fitting
from saco.calibration.probe_fitting import ProbeDataset
from saco.engine.hooks import UNCONDITIONAL, HiddenStateKey

KEY = HiddenStateKey(UNCONDITIONAL, 1)
WIDTH = 16
CONCEPT, STYLE = torch.eye(WIDTH)[:2]


def build_images(image_count, offset, generator):
    return 0.3 * torch.randn(image_count, 4, 4, WIDTH, generator=generator) + offset


def compute_logits(probe, images):
    return ProbeBank([probe], torch.device("cpu")).compute_logit_maps({KEY: images})


@pytest.mark.parametrize("is_preliminary", [False, True])
def test_a_final_probe_detects_the_concept_in_a_style_that_only_negative_images_had(is_preliminary):
    generator, dataset = torch.Generator().manual_seed(0), ProbeDataset(1, 1)
    for index, (offset, label) in enumerate([(2 * CONCEPT, 1), (0, 0), (6 * STYLE, 0)]):
        labels = torch.full((20, 4, 4), label)
        dataset.add_cells({KEY: build_images(20, offset, generator)}, labels, range(20 * index, 20 * index + 20))
    probe = dataset.fit_probe((KEY,), 16, 200, (), is_preliminary)
    styled_recall = (compute_logits(probe, build_images(20, 2 * CONCEPT + 6 * STYLE, generator)) > 0).float().mean()
    assert (styled_recall > 0.8) == (not is_preliminary)
    assert (compute_logits(probe, build_images(20, 6 * STYLE, generator)) < 0).float().mean() > 0.98


@pytest.mark.parametrize("image_count", [20, 400])
def test_the_probe_dataset_stays_within_its_memory_limit(monkeypatch, image_count):
    monkeypatch.setattr(probe_fitting, "MAX_DATASET_BYTES", 2**16)
    features = {HiddenStateKey(UNCONDITIONAL, block): torch.zeros(1, 8, 8, 32) for block in (1, 2)}
    dataset = ProbeDataset(image_count * 64, bytes_per_cell=2 * 32 * 2)
    for index in range(image_count):
        dataset.add_cells(features, torch.zeros(1, 8, 8, dtype=torch.long), [index])
    assert sum(tensor.nbytes for tensor in dataset._cells.features.values()) == pytest.approx(2**16, rel=0.2)
