"""The verdicts on the paper's claims, from synthetic values."""

import numpy as np
import pandas as pd
import pytest
from support.workflow import load_study_config

from saco.report.claims import build_claims_table
from saco.report.sources import ReportData
from saco.study.planning.tables import TableSpec

IMAGE_COUNT = 40


def build_rate_rows(task, method, metric, positive_count):
    images = np.arange(IMAGE_COUNT)
    columns = {"task": task, "method": method, "repeat": 0, "dataset": "first", "metric": metric, "target": True}
    columns |= {"kind": "rate", "floor": 0.0, "ceiling": 1.0, "image": images, "cluster": images}
    return pd.DataFrame(columns | {"value": (images < positive_count).astype(float)})


def get_claim(prefix, *rows):
    data = ReportData(TableSpec(title="Claims", layout="claims"), load_study_config())
    data.values = pd.concat([build_rate_rows(*row) for row in rows])
    frame = build_claims_table(data).frame
    assert list(frame) == ["claim", "source", "published", "measured", "low", "high", "verdict"]
    [claim] = frame[frame.claim.str.startswith(prefix)].itertuples()
    return claim


@pytest.mark.parametrize(
    ("saco_count", "verdict"), [(5, "replicated"), (19, "inconclusive"), (20, "inconclusive"), (35, "contradicted")]
)
def test_the_verdict_follows_the_interval_and_the_claimed_direction(saco_count, verdict):
    claim = get_claim("SaCo lowers ACC_t", ("church", "vanilla", "acc_t", 20), ("church", "saco", "acc_t", saco_count))
    assert (claim.verdict, claim.measured) == (verdict, pytest.approx((saco_count - 20) / IMAGE_COUNT))
    assert claim.published < 0


@pytest.mark.parametrize(
    ("prefix", "higher", "lower"),
    [
        ("SaCo lowers ASR", ("rust", "vanilla", "asr"), ("rust", "saco", "asr")),
        ("SaCo keeps ACC_o better than EVAR-a", ("church", "saco", "acc_o"), ("church", "evar-a", "acc_o")),
        ("The benign book suits", ("rust", "saco", "clean"), ("rust", "claim.neighbour", "clean")),
        ("Nearest neighbour suits", ("church", "saco", "clean"), ("church", "claim.benign", "clean")),
        ("Merged books", ("church", "vanilla", "acc_t"), ("church", "claim.merged", "acc_t")),
        ("Combining with SaCo helps EVAR", ("rust", "claim.evar-a+saco", "removed"), ("rust", "evar-a", "removed")),
        ("CLIP overstates", ("parachute", "saco", "acc_t"), ("parachute", "saco", "vlm_acc_t")),
    ],
)
def test_each_claim_can_be_replicated_contradicted_or_unmeasured(prefix, higher, lower):
    assert get_claim(prefix, (*higher, 30), (*lower, 10)).verdict == "replicated"
    assert get_claim(prefix, (*higher, 10), (*lower, 30)).verdict == "contradicted"
    assert get_claim(prefix, (*higher, 30)).verdict == "not measured"
