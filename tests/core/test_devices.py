"""Selecting a device and a precision."""

import warnings

import pytest
import torch
from support.fake_gpu import FAKE_DEVICE, fake_gpu
from support.workflow import load_study_config

import saco
from saco import SacoError
from saco.core.devices import select_dtype, select_text_encoder_dtype


def test_an_outdated_driver_is_reported_with_a_remedy(monkeypatch):
    def report_old_driver():
        warnings.warn("CUDA initialization: The NVIDIA driver on your system is too old. Please update.", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", report_old_driver)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    device = load_study_config(model_job={"gpu": True}).backbone.device
    with pytest.raises(SacoError, match=r"too old.*driver 580 or later.*older CUDA"):
        saco.load("mini", device=device)


def test_precision_depends_on_the_device():
    with fake_gpu(capability=(7, 5)):
        assert select_dtype(None, FAKE_DEVICE) == torch.float32
        with pytest.raises(SacoError, match="no bf16"):
            select_dtype("bf16", FAKE_DEVICE)
    assert [select_text_encoder_dtype(torch.bfloat16, device) for device in (FAKE_DEVICE, torch.device("cpu"))] == [
        torch.float16,
        torch.float32,
    ]
