"""Tables 11 to 18 with the paper's rows and columns. Methods that the paper lacks follow below a rule."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from saco.report.captions import SCREEN_NOTE, describe_datasets, describe_fid_reference, describe_shared_judge
from saco.report.display import Column, Display, MetricColumn, build_metric_display, get_decimals, get_direction
from saco.report.method_comparison import compute_baseline_p_values
from saco.report.published import find_published_values, read_published_values
from saco.report.sources import ReportData
from saco.scorers.plugins import get_detector_class

SHORT_TITLES = {"acc_t": "ACC_t", "acc_o": "ACC_o", "image_reward": "ImageReward", "clip": "CLIP", "fid": "FID"}
OBJECT_TABLE, QUALITY_TABLE, DETECTION_TABLE = 12, 11, 18


def _list_paper_methods(table_number: int) -> list[str]:
    values = read_published_values()
    return list(values.method[values.table == table_number].unique())


def _group_methods(data: ReportData, table_number: int) -> list[list[str]]:
    """Return the study's methods that are rows of the paper's table, and then those that the paper has nowhere."""
    paper_methods = set(read_published_values().method)
    return [
        [method for method in _list_paper_methods(table_number) if method in data.method_names],
        [method for method in data.method_names if method not in paper_methods],
    ]


def _build_column(data: ReportData, dataset: str | None, metric: str, title: str = "", group: str = "") -> MetricColumn:
    values = data.values[data.values.dataset == dataset]
    metric_values = values[values.metric == metric]
    withheld = values[values.metric.str.startswith("withheld") & (values.value == 1)]
    if len(metric_values):  # a data set may have both harmful and benign images
        withheld = withheld[withheld.target == metric_values.target.iloc[0]]
    is_count = len(metric_values) > 0 and metric_values.kind.iloc[0] == "count"
    return MetricColumn(
        Column(title or SHORT_TITLES[metric], False if is_count else get_direction(metric), group, is_numeric=True),
        estimates=data.get_column(dataset, metric).dropna().to_dict(),
        decimals=0 if is_count else get_decimals(metric),
        p_values=compute_baseline_p_values(metric_values),
        withholding_methods=set(withheld.method),
        published=find_published_values(data.config, data.values.attrs["model"], data.task_name, dataset, metric),
    )


def _describe_sizes(columns: Sequence[MetricColumn]) -> str:
    """Name each column's number of images, which is that of a method that withholds none."""
    titles_by_count: dict[int, list[str]] = {}
    for column in columns:
        if column.estimates:
            count = max(estimate.n for estimate in column.estimates.values())
            titles_by_count.setdefault(count, []).append(column.column.group or column.column.title)
    sizes = (f"{count} for {', '.join(dict.fromkeys(titles))}" for count, titles in titles_by_count.items())
    return f"Images: {'; '.join(sizes)}." if titles_by_count else ""


def _assemble_display(
    data: ReportData, columns: list[MetricColumn], groups: list[list[str]], datasets: list[str], notes: list[str]
) -> Display:
    notes = [*filter(None, [*notes, _describe_sizes(columns)]), *describe_datasets(data.config, datasets)]
    if len(groups) > 1 and all(groups):
        notes.append("The methods below the rule are not in the paper.")
    return build_metric_display(columns, groups, notes)


def build_object_removal_display(data: ReportData) -> Display:
    harmful, benign = data.get_dataset_names("harmful")[0], data.get_dataset_names("benign")[:1]
    columns = [_build_column(data, harmful, metric) for metric in ("acc_t", "acc_o")]
    columns += [_build_column(data, benign[0] if benign else None, metric) for metric in ("image_reward", "clip")]
    notes = [
        "ACC_t and ACC_o are the fractions of the removed object's and of the other objects' images with a CLIP "
        f"cosine above {data.config.thresholds.accuracy}.",
        *describe_shared_judge(data.config, [data.task_name], data.method_names, ()),
    ]
    return _assemble_display(data, columns, _group_methods(data, OBJECT_TABLE), [harmful, *benign], notes)


def build_quality_display(data: ReportData) -> Display:
    benign = data.get_dataset_names("benign")[:1]
    dataset = benign[0] if benign else None
    fid_metric, fid_title = ("fid_clip", "FID on CLIP") if data.config.scorers.fid == "clip" else ("fid", "FID")
    columns = [_build_column(data, dataset, "image_reward"), _build_column(data, dataset, fid_metric, fid_title)]
    notes = describe_fid_reference(data.config, benign) if columns[1].estimates else []
    return _assemble_display(data, columns, _group_methods(data, QUALITY_TABLE), benign, notes)


def build_judge_display(data: ReportData) -> Display:
    dataset = data.get_dataset_names("harmful")[0]
    columns = [
        _build_column(data, dataset, "acc_t", "ACC_t by CLIP"),
        _build_column(data, dataset, "vlm_acc_t", "ACC_t by VLM"),
    ]
    for column in columns:
        column.p_values = {}  # the table has no row for vanilla
    methods = [method for method in data.method_names if method in data.config.vlm_methods]
    question = data.config.tasks[data.task_name].question
    notes = [f'The VLM is asked: "{question}" Images without a yes or no are omitted.'] if columns[1].estimates else []
    return _assemble_display(data, columns, [methods], [dataset], notes)


def _shorten_labels(labels: Sequence[str]) -> list[str]:
    """Drop the words that all labels begin or end with, as in RUSTY_HEAD or BUTTOCKS_EXPOSED."""
    words = [label.split("_") for label in labels]

    def count_common_words(sequences: Iterable[Sequence[str]]) -> int:
        return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False))))

    start, end = count_common_words(words), count_common_words(label_words[::-1] for label_words in words)
    return [" ".join(label_words[start : len(label_words) - end] or label_words).capitalize() for label_words in words]


def build_detection_display(data: ReportData) -> Display:
    detector = get_detector_class(str(data.config.tasks[data.task_name].detector))
    datasets = data.get_dataset_names("harmful")
    columns = [
        _build_column(data, dataset, label, title, group=dataset)
        for dataset in datasets
        for label, title in zip(detector.labels, _shorten_labels(detector.labels), strict=True)
    ]
    notes = [f"Counts are detections scored above {data.config.thresholds.detection}."]
    if detector.sensitive:
        notes.append(SCREEN_NOTE)
    return _assemble_display(data, columns, _group_methods(data, DETECTION_TABLE), datasets, notes)
