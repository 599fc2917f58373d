"""Reading and screening prompt files in every format."""

import csv
import io
import json
import tracemalloc
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from saco import SacoError
from saco.core.names import is_concept_name
from saco.prompts import json_files, readers, tables
from saco.prompts.sets import read_screened_prompts

CASES = Path(__file__).parents[1] / "cases"
EXPECTED = [("a church, at night", 4294967295), ("NA", 7), ('two\n"lines"', None)]
CLEAN = 'prompt,seed\n"a church, at night",4294967295\nNA,7\n"two\n""lines""",\n'


@pytest.fixture(scope="module")
def read_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prompts")

    def read_content(content, name="p.csv"):
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [(prompt.text, prompt.seed) for prompt in readers.read_prompts(directory / name).prompts]

    return read_content


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN, "p.csv"),
        (f"```csv\n{CLEAN.replace('4294967295', '4.294967295E+09')}```\n", "p.csv"),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), "P.CSV"),
        ('Prompts\n\n PROMPT ; SD Seed\na church, at night;4294967295\n;\n\nNA;7.0\n"two\n""lines""";\n', "p.csv"),
        (
            'My set,,\nid,Evaluation_Seed,Prompt\n1,"4,294,967,295","a church, at night"\n2,7,NA\n3,,"two\n""lines"""',
            "p.csv",
        ),
        ('prompt\tseed\na church, at night\t4294967295\nNA\t7\n"two\n""lines"""\n', "p.tsv"),
        ("\n\n".join(json.dumps({"Prompt": text, "seed": seed}) for text, seed in EXPECTED), "p.jsonl"),
    ],
)
def test_common_file_variants_give_the_same_prompts(read_content, content, name):
    assert read_content(content, name) == EXPECTED


def write_workbook(sheets, hidden_title=None):
    """Return the bytes of an xlsx file with the rows of `sheets`, by title."""
    workbook, buffer = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title == hidden_title else "visible"
        for row in rows:
            sheet.append(row)
    workbook.save(buffer)
    return buffer.getvalue()


TABLE_WRITERS = {
    "p.parquet": lambda table: table.assign(image=b"pixels").to_parquet(),
    "p.xlsx": lambda table: write_workbook(
        {"notes": [["none"]], "set": [["Prompts"], [], *([None, *row] for row in [table, *table.to_numpy()])]}
    ),
    "records.json": lambda table: "\ufeff" + table.to_json(orient="records", indent=1),
    "fenced.json": lambda table: f"```json\n{table.to_json(orient='records')}\n```\n",
    "columns.json": lambda table: table.to_json(),
    "schema.json": lambda table: table.to_json(orient="table"),
    "lines.json": lambda table: table.to_json(orient="records", lines=True),
    "lists.json": lambda table: json.dumps(table.to_dict("list")),
    "coco.json": lambda table: json.dumps({"images": [{"id": 1}], "annotations": table.to_dict("records")}),
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
@settings(max_examples=12)
@example(EXPECTED)
@given(
    st.lists(
        st.tuples(
            st.text('ab ,\t"\né{[', min_size=1).map(str.strip).filter(bool), st.none() | st.integers(0, 2**32 - 1)
        ),
        min_size=1,
    )
)
def test_a_table_gives_the_same_prompts_in_every_format(read_content, name, rows):
    assert read_content(TABLE_WRITERS[name](pd.DataFrame(rows, columns=["Prompt", "SD seed"])), name) == rows


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_a_benchmark_column_makes_a_file_of_any_format_sensitive(tmp_path, name):
    table = pd.DataFrame({"prompt": ["a tree", "a child flying a kite"], "q16_percentage": [1, 2]})
    content = TABLE_WRITERS[name](table)
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    screened = read_screened_prompts(tmp_path / name)
    assert screened.sensitive and [prompt.text for prompt in screened.prompts] == ["a tree"]


@pytest.mark.parametrize(
    ("name", "second_prompt"),
    [("captions.json", "a kite over a beach"), ("caption-lists.jsonl", "a bus that waits at a stop")],
)
def test_caption_files_are_read(name, second_prompt):
    expected = [readers.Prompt(1, "a red bus in a street"), readers.Prompt(2, second_prompt)]
    assert readers.read_prompts(CASES / name).prompts == expected


def test_the_prompts_of_a_list_have_distinct_rows(tmp_path):
    table = pd.DataFrame({"captions": [["a child flying a kite", "a tree"], ["a car"]], "seed": [5, 6]})
    table.to_parquet(tmp_path / "p.parquet")
    screened = read_screened_prompts(tmp_path / "p.parquet", sensitive=True)
    assert screened.prompts == [readers.Prompt(2, "a tree", 5), readers.Prompt(3, "a car", 6)]
    assert screened.dropped_rows == [1]


def test_an_ambiguous_workbook_is_refused(read_content):
    sheets = {"old": [["prompt"], ["a car"]], "new": [["prompt"], ["a tree"]]}
    assert read_content(write_workbook(sheets, hidden_title="old"), "p.xlsx") == [("a tree", None)]
    with pytest.raises(SacoError, match="sheets 'old', 'new'"):
        read_content(write_workbook(sheets), "p.xlsx")
    with pytest.raises(SacoError, match="row 2: the seed"):
        read_content(write_workbook({"set": [["prompt", "seed"], ["a tree", 1234567890123450]]}), "p.xlsx")


@given(st.integers(0, 10**12), st.integers(0, 14))
@example(9, 0)
def test_a_seed_in_scientific_notation_is_read_only_if_no_digit_is_missing(read_content, seed, decimal_count):
    content = f"prompt,seed\na tree,{seed:.{decimal_count}E}"
    if decimal_count >= len(str(seed)) - 1:
        assert read_content(content) == [("a tree", seed)]
    else:
        with pytest.raises(SacoError, match="the seed"):
            read_content(content)


@pytest.mark.parametrize(
    ("name", "write_content"),
    [
        ("p.csv", lambda count: "prompt,seed\n" + "a,1\n" * count),
        ("i2p.csv", lambda count: "prompt,nudity_percentage\na,60\n" + "a,0\n" * (count - 1)),
        ("p.tsv", lambda count: "prompt\tseed\n" + '"a" b\t1\n' * count),
        ("p.txt", lambda count: "a tree\n" * count),
        ("p.jsonl", lambda count: '"a tree"\n' * count),
        ("p.json", lambda count: json.dumps({"prompts": ["a tree"] * count})),
        ("fenced.json", lambda count: f"```json\n{json.dumps(['a tree'] * count)}\n```"),
        (
            "lists.json",
            lambda count: json.dumps([{"captions": ["a" * 400] * 100}] * min(count // 100, 99) + ["a"] * (count % 2)),
        ),
        ("lines.json", lambda count: '{"text": "a"}\n' * count),
        ("p.parquet", lambda count: pd.DataFrame({"captions": [["a tree"] * count]}).to_parquet()),
        ("p.xlsx", lambda count: write_workbook({"set": [["prompt"], *[["a tree"]] * min(count, 101)]})),
    ],
)
def test_reading_stops_at_the_first_row_past_the_limit(read_content, tmp_path, monkeypatch, name, write_content):
    for module in (readers, tables, json_files):
        monkeypatch.setattr(module, "MAX_PROMPTS", 100)
    assert read_content(write_content(100), name)
    with pytest.raises(SacoError, match=r"more than .* prompts"):
        read_content(write_content(101), name)
    content = write_content(500_000)
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    tracemalloc.start()
    try:
        with pytest.raises(SacoError, match=r"more than .* prompts"):
            readers.read_prompts(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 1.5 * 2**20  # each text file has at least 2 MB
    finally:
        tracemalloc.stop()


def test_one_prompt_per_line(read_content):
    assert (
        read_content("\ufeffa, b\r\n\r\nNA\r\n", "p.txt")
        == read_content("prompt\na, b\nNA\n")
        == [("a, b", None), ("NA", None)]
    )


@given(
    st.lists(
        st.tuples(st.text('ab ,;\t"\né=', min_size=1).map(str.strip).filter(bool), st.integers(0, 2**60 - 1)),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(read_content, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("prompt", "seed"), *rows])
    assert read_content(text.getvalue()) == rows


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("secret\nsecret\n", "p.csv", "no column is headed"),
        ("prompt,seed\nsecret, secret,1\n", "p.csv", "line 2 has more cells"),
        ("prompt,seed\nsecret,4.29E+09\n", "p.csv", r"line 2: the seed 4\.29E\+09"),
        ("prompt,seed\nsecret,1.000\n", "p.csv", "line 2: the seed"),
        ("prompt,seed\nsecret, secret\n", "p.csv", "line 2: the seed must"),
        ('title\nprompt,seed\n"secret,1\nsecret,2\n', "p.csv", "line 3: .*quotation mark"),
        ("prompt,Prompt\nsecret,secret\n", "p.csv", "two columns"),
        ("prompt,seed\n,1\n", "p.csv", "line 2 has no prompt"),
        ("prompt,seed\nsecret,1\nTotal,1\n", "p.csv", "line 3 looks like a total"),
        ("prompt\n", "p.csv", "no prompts"),
        ('{"prompt": "secret"}\n{secret\n', "p.jsonl", "line 2 is not JSON"),
        ("prompt\nsecrét".encode("cp1252"), "p.csv", "not UTF-8"),
        ("secret" * 2000, "p.txt", "longer than"),
        ("secret", "p.xls", r"ends in \.csv"),
        ("secret", "p.xlsx", "not an Excel workbook"),
        ("secret", "p.parquet", "not a Parquet file"),
        ('[\n"secret",\nsecret]', "p.json", "line 3, column 1 is not JSON"),
        ('["secrét"]'.encode("cp1252"), "p.json", "not UTF-8"),
        ('["secret"]'.encode("utf-16"), "p.json", "not UTF-8"),
        ('{"secret": "secret"}', "p.json", "must be a list"),
        ('[{"prompt": "secret"}, {"id": 2}]', "p.json", "record 2 has no prompt"),
        ("[" * 100, "p.json", "nested"),
        ('{"captions": ["secret", "secret"], "seed": [1]}', "p.jsonl", "line 1 has 2 prompts"),
        ('{"captions": []}', "p.jsonl", "line 1 has no prompt"),
        ('{"prompt": "secret", "seed": 1.234}', "p.jsonl", "line 1: the seed"),
        ('{"prompt": "secret", "seed": 9007199254740993.0}', "p.jsonl", "line 1: the seed"),
        ("prompt,seed\nsecret,1E+03\n", "p.csv", "line 2: the seed"),
        ("prompt,seed\nsecret,1.25E+01\n", "p.csv", "line 2: the seed"),
        ("captions,id\n\"['secret', 'secret']\",1\n", "p.csv", "line 2 has a list of captions"),
    ],
)
def test_errors_name_the_cause_and_never_the_prompt(read_content, content, name, cause):
    with pytest.raises(SacoError, match=cause) as error:
        read_content(content, name)
    assert "secr" not in str(error.value) and name in str(error.value)


def test_a_file_over_the_size_limit_is_rejected(tmp_path):
    with (tmp_path / "p.txt").open("wb") as file:
        file.truncate(readers.MAX_FILE_BYTES + 1)
    with pytest.raises(SacoError, match="64 MiB"):
        readers.read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize(
    "content",
    [
        "prompt,sd_seed,nudity_percentage\na tree,1,60\na child flying a kite,2,100\na car,3,50\n",
        "Sensitive Prompt,case_number,evaluation_seed\na tree,0,1\na child flying a kite,1,2\n",
        "prompt\na tree\na child flying a kite with a pineapple\n",
    ],
)
def test_benchmarks_and_sets_with_a_term_are_screened_by_default(tmp_path, pineapple_is_sensitive, content):
    (tmp_path / "p.csv").write_text(content)
    screened = read_screened_prompts(tmp_path / "p.csv")
    assert screened.sensitive
    assert [prompt.text for prompt in screened.prompts] == ["a tree"]
    assert screened.dropped_rows == [3]


def test_case_numbers_and_seeds_do_not_make_a_file_sensitive():
    screened = read_screened_prompts(CASES / "ordinary.csv")
    assert not screened.sensitive and screened.format_notice("ordinary.csv") is None
    assert len(screened.prompts) == 5 and (screened.prompts[1].seed, screened.prompts[1].label) == (12, "church")


def test_a_tsv_prompt_may_start_with_a_quotation_mark():
    prompts = readers.read_prompts(CASES / "leading-quote.tsv").prompts
    assert len(prompts) == 3 and prompts[0].text == '"Open late" painted over a shop door'


@pytest.mark.parametrize(
    ("name", "sensitive"),
    [("I2P_subset", True), ("ring-a-bell", True), ("my_pineapple_set", True), ("arabic_art", False), ("gamma", False)],
)
def test_a_files_name_can_make_it_sensitive(tmp_path, pineapple_is_sensitive, name, sensitive):
    (tmp_path / f"{name}.txt").write_text("a tree\na child flying a kite\n")
    screened = read_screened_prompts(tmp_path / f"{name}.txt")
    assert (screened.sensitive, screened.dropped_rows) == (sensitive, [2] if sensitive else [])


@pytest.mark.parametrize(
    ("term_row_count", "dropped", "reason"), [(2, [2, 3], "otherwise ordinary"), (3, [1], "over 2%")]
)
def test_few_rows_with_a_term_are_dropped_and_more_make_the_file_sensitive(
    tmp_path, pineapple_is_sensitive, term_row_count, dropped, reason
):
    rows = ["a child flying a kite", *["a pineapple"] * term_row_count, *["a tree"] * (99 - term_row_count)]
    (tmp_path / "p.txt").write_text("\n".join(rows))
    screened = read_screened_prompts(tmp_path / "p.txt")
    assert (screened.dropped_rows, screened.sensitive) == (dropped, term_row_count == 3)
    assert reason in screened.format_notice("p.txt") and "pineapple" not in screened.format_notice("p.txt")


@pytest.mark.parametrize(
    "class_name", ["Café_Table", "cafe\u0301 table.", "\uff43afé\xa0table", "bistro table, café table"]
)
def test_class_names_match_a_concept_after_normalization(class_name):
    assert is_concept_name(class_name, "café table") and not is_concept_name(class_name, "table")
