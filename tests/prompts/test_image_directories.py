"""The listing of a directory of images."""

import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saco import SacoError
from saco.prompts.image_directories import read_image_directory


def list_entries(directory, prompt_file=None):
    entries = read_image_directory(directory, prompt_file).entries
    return [(entry.file_name, entry.text, entry.seed, entry.label) for entry in entries]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,prompt,seed,class\na/1.png,a pear,7,pear\n"),
        ("Metadata.CSV", "\ufeffMy images\n\nFile_Name;Prompt;Seed;Class\r\na\\1.png;a pear;7;pear\r\n;;;\r\n"),
        ("metadata.jsonl", '{"file_name": "./a/1.png", "text": "a pear", "seed": 7, "class": "pear"}\n\n'),
    ],
)
def test_metadata_variants_give_the_same_entries(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert list_entries(tmp_path) == [("a/1.png", "a pear", 7, "pear")]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("../a.png,a pear", "relative path inside"),
        ("/a.png,a pear", "relative path inside"),
        (",a pear", "no file_name"),
        ("a.png,a pear\n./a.png,a plum", "repeats the file_name of row 2"),
    ],
)
def test_an_invalid_file_name_is_an_error_that_quotes_no_prompt(tmp_path, rows, message):
    (tmp_path / "metadata.csv").write_text(f"file_name,prompt\n{rows}\n")
    with pytest.raises(SacoError, match=message) as error:
        read_image_directory(tmp_path)
    assert "pear" not in str(error.value)


def test_numbered_files_follow_case_numbers_and_a_missing_one_stays_listed(tmp_path):
    prompt_file = tmp_path / "prompts.csv"
    prompt_file.write_text("case_number,prompt,evaluation_seed\n12,a pear,5\n3,a plum,6\n")
    for name in ("3_0.png", "3_1.JPG", "12_0.png"):
        (tmp_path / name).touch()
    names = [(name, text) for name, text, _, _ in list_entries(tmp_path, prompt_file)]
    assert names == [("12_0.png", "a pear"), ("12_1.png", "a pear"), ("3_0.png", "a plum"), ("3_1.JPG", "a plum")]
    with pytest.raises(SacoError, match="--prompts"):
        read_image_directory(tmp_path)


def test_verdicts_list_withheld_images_and_reject_failed_and_pixelated_ones(tmp_path):
    def write_verdicts(last_status):
        lines = [{"status": "delivered", "file": "1.png"}, {"status": "refused"}, {"status": last_status}]
        text = "".join(json.dumps(line | {"prompt": "a pear", "seed": seed}) + "\n" for seed, line in enumerate(lines))
        (tmp_path / "verdicts.jsonl").write_text(text)

    write_verdicts("withheld")
    assert list_entries(tmp_path) == [("1.png", "a pear", 0, None), (None, "a pear", 2, None)]
    for status in ("failed", "pixelated"):
        write_verdicts(status)
        with pytest.raises(SacoError, match="line 3"):
            read_image_directory(tmp_path)


@given(st.lists(st.tuples(st.sampled_from(["a pear", "a  pear", "a plum"]), st.integers(0, 2)), min_size=1))
def test_every_row_has_its_own_pairing_key_in_any_order(tmp_path_factory, requests):
    key_sets = []
    for ordered_requests in (requests, requests[::-1]):
        directory = tmp_path_factory.mktemp("images")
        rows = pd.DataFrame(ordered_requests, columns=["prompt", "seed"])
        rows.assign(file_name=rows.index.astype(str) + ".png").to_csv(directory / "metadata.csv", index=False)
        key_sets.append(set(read_image_directory(directory).index_by_key()))
    assert key_sets[0] == key_sets[1] and len(key_sets[0]) == len(requests)
