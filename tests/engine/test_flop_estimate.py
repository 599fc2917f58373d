"""The FLOP formula that prices a method's retries, against PyTorch's counter."""

import pytest

from saco.core.flops import count_flops
from saco.engine.cost import estimate_flops
from saco.engine.specs import RELEASED_MODELS


def test_counted_flops_agree_with_the_estimate(mini):
    prompt = "a church and a tree on the beach"
    token_count = len(mini.backbone.text.encode([prompt] * 2)[0])
    counted = count_flops(lambda: mini.generate([prompt], decode=False))
    assert counted == pytest.approx(estimate_flops(mini.spec, text_tokens=token_count), rel=0.15)


def test_flops_of_infinity_2b():
    # Infinity's probability loop also projects the text again at each scale, for 115.6 in all.
    assert estimate_flops(RELEASED_MODELS["infinity-2b"]) / 1e12 == pytest.approx(115.2, abs=0.1)
    assert estimate_flops(RELEASED_MODELS["infinity-2b"], 9) / 1e12 == pytest.approx(12.05, abs=0.1)
