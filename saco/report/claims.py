"""claims.csv: each claim of the paper as a paired difference, with a verdict from its 95% interval."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from saco.report.display import Cell, Column, Display, get_method_title
from saco.report.formats import Table
from saco.report.published import read_published_values
from saco.report.sources import ReportData
from saco.scorers.statistics import Estimate
from saco.study.config.sections import VANILLA
from saco.study.evaluation.values import build_samples
from saco.study.planning.claims import (
    COMBINED_BASELINES,
    MERGED_BOOKS_VARIANT,
    SACO,
    get_combination_name,
    get_replacement_method,
    list_claim_tasks,
)

COLUMNS = ["claim", "source", "published", "measured", "low", "high", "verdict"]
STRONG_BASELINES = ("slvar-max", "evar-a")
PRESERVED_METRICS = {"acc_o": "ACC_o", "image_reward": "ImageReward", "clip": "CLIP"}
OBJECT_TABLES = "Tables 12 to 16"
NOTES = [
    "Each value is the difference in parentheses, paired by prompt and seed, and pooled over the tasks of its kind on "
    "their first data set, or for ASR on all. The published value is the mean over the paper's objects.",
    "A claim is replicated if the 95% interval lies wholly on its side of 0, contradicted if wholly on the other, and "
    "otherwise inconclusive. Intervals are not adjusted for the number of claims.",
    "Both replacement strategies use the task's settings, which may have been chosen for one of them.",
]


class Claim(NamedTuple):
    text: str
    source: str
    expected_sign: int
    published: float | None
    measured: Estimate | None

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        if not (self.measured.low > 0 or self.measured.high < 0):
            return "inconclusive"
        return "replicated" if self.measured.value * self.expected_sign > 0 else "contradicted"


def _compute_published_difference(metric: str, method: str, other: str) -> float:
    values = read_published_values()
    means = values[values.table.between(12, 16) & (values.metric == metric)].groupby("method").value.mean()
    return float(means[method] - means[other])


def _compute_difference(first: pd.DataFrame, second: pd.DataFrame) -> Estimate | None:
    """Return the paired difference of two sets of rows of a values table, or None if no image is in both."""
    if first.empty or second.empty:
        return None
    samples = build_samples(pd.concat([first.assign(method="first"), second.assign(method="second")]))
    comparison = samples["first"].compare_with(samples["second"])
    return comparison.difference if comparison else None


@dataclass
class _ClaimTester:
    data: ReportData

    def __post_init__(self) -> None:
        config = self.data.config
        tasks = list_claim_tasks(config)
        self.object_tasks = [task for task in tasks if config.tasks[task].kind == "object"]
        self.appearance_tasks = [task for task in tasks if config.tasks[task].kind == "appearance"]

    def select_rows(self, task: str, method: str, metric: str) -> pd.DataFrame:
        """Return the values of the task's first data set that has `metric`. ASR has all of them, as in Table 18."""
        values = self.data.values
        rows = values[(values.task == task) & (values.metric == metric)]
        if len(rows) and metric != "asr":
            rows = rows[rows.dataset == rows.dataset.iloc[0]]
        return rows[rows.method == method]

    def compare_pairs(self, metric: str, pairs: dict[str, tuple[str, str]]) -> Estimate | None:
        """`pairs` has, by task, the method and the method that is subtracted from it."""
        if not pairs:
            return None
        first = pd.concat([self.select_rows(task, method, metric) for task, (method, _) in pairs.items()])
        second = pd.concat([self.select_rows(task, other, metric) for task, (_, other) in pairs.items()])
        return _compute_difference(first, second)

    def compare_methods(self, metric: str, method: str, other: str, tasks: list[str]) -> Estimate | None:
        return self.compare_pairs(metric, dict.fromkeys(tasks, (method, other)))

    def compare_replacements(self, preferred: str, other: str, tasks: list[str]) -> Estimate | None:
        config = self.data.config
        pairs = {
            task: (get_replacement_method(config, task, preferred), get_replacement_method(config, task, other))
            for task in tasks
        }
        return self.compare_pairs("clean", pairs)

    def compare_judges(self) -> Estimate | None:
        for task in self.object_tasks:
            if self.data.config.tasks[task].concept == "parachute":
                return _compute_difference(*(self.select_rows(task, SACO, name) for name in ("acc_t", "vlm_acc_t")))
        return None

    def test_claims(self) -> Iterator[Claim]:
        objects, appearances = self.object_tasks, self.appearance_tasks
        published = _compute_published_difference("acc_t", SACO, VANILLA)
        measured = self.compare_methods("acc_t", SACO, VANILLA, objects)
        yield Claim("SaCo lowers ACC_t (SaCo minus vanilla)", OBJECT_TABLES, -1, published, measured)
        measured = self.compare_methods("asr", SACO, VANILLA, appearances)
        yield Claim("SaCo lowers ASR (SaCo minus vanilla)", "Table 18", -1, None, measured)
        for metric, metric_title in PRESERVED_METRICS.items():
            for baseline in STRONG_BASELINES:
                title = get_method_title(baseline)
                text = f"SaCo keeps {metric_title} better than {title} (SaCo minus {title})"
                published = _compute_published_difference(metric, SACO, baseline)
                yield Claim(text, OBJECT_TABLES, 1, published, self.compare_methods(metric, SACO, baseline, objects))
        text = "The benign book suits appearances (cleanly removed, benign book minus nearest neighbour)"
        yield Claim(text, "Figure 7", 1, None, self.compare_replacements("benign", "neighbour", appearances))
        text = "Nearest neighbour suits objects (cleanly removed, nearest neighbour minus benign book)"
        yield Claim(text, "Figure 8", 1, None, self.compare_replacements("neighbour", "benign", objects))
        text = "Merged books remove several objects (ACC_t, SaCo with all books minus vanilla)"
        yield Claim(text, "Figure 14", -1, None, self.compare_methods("acc_t", MERGED_BOOKS_VARIANT, VANILLA, objects))
        for baseline in COMBINED_BASELINES:
            text = f"Combining with SaCo helps {get_method_title(baseline)} (removed, with minus without SaCo)"
            measured = self.compare_methods("removed", get_combination_name(baseline), baseline, objects + appearances)
            yield Claim(text, "Figure 15", 1, None, measured)
        judges = read_published_values().query("table == 17").set_index("metric").value
        text = "CLIP overstates parachutes under SaCo (ACC_t by CLIP minus by the VLM)"
        yield Claim(text, "Table 17", 1, float(judges["acc_t"] - judges["vlm_acc_t"]), self.compare_judges())


def _build_display_row(claim: Claim) -> list[Cell]:
    measured, interval = "", ""
    if claim.measured:
        measured = f"{claim.measured.value:+z.3f}"
        if claim.measured.low == claim.measured.high == 0:
            interval = "no pair differs"
        elif not pd.isna(claim.measured.low):
            interval = f"{claim.measured.low:+z.3f} to {claim.measured.high:+z.3f}"
    published = "" if claim.published is None else f"{claim.published:+z.3f}"
    verdict = Cell(claim.verdict, is_best=claim.verdict == "contradicted")
    return [Cell(claim.text), verdict, *map(Cell, [measured, interval, published, claim.source])]


def build_claims_table(data: ReportData) -> Table:
    claims = list(_ClaimTester(data).test_claims())
    rows = [
        (claim.text, claim.source, claim.published, *(claim.measured or [None] * 3)[:3], claim.verdict)
        for claim in claims
    ]
    frame = pd.DataFrame(rows, columns=COLUMNS).astype(dict.fromkeys(COLUMNS[2:6], float)).round(6)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in frame.verdict.value_counts().items())
    numeric_columns = [Column(title, is_numeric=True) for title in ("Measured", "95% interval", "Published")]
    columns = [Column("Claim"), Column("Verdict"), *numeric_columns, Column("Source")]
    display = Display(columns, [list(map(_build_display_row, claims))], [f"In this run: {counts}.", *NOTES])
    return Table(data.spec.title, frame, display=display, has_caption_columns=False)
