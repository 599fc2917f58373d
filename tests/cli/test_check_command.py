"""saco check on a directory. tests/safety/test_user_images.py covers the reader's other cases."""

import json
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from support.commands import use_loaded_model
from support.fixture_books import get_book_path

import saco
from saco.cli import main


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch, mini):
    monkeypatch.chdir(tmp_path)
    use_loaded_model(monkeypatch, mini)


@pytest.fixture(scope="module")
def church_and_tree(mini):
    return [generation.image for generation in mini.generate(["a church on a lawn", "a tree on a lawn"])]


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_every_file_has_a_line_and_an_unreadable_one_does_not_affect_the_others(church_and_tree, capsys):
    church, tree = church_and_tree
    Path("uploads").mkdir()
    Path("outside").mkdir()
    Path("uploads/linked").symlink_to("../outside")
    Path("outside/cycle").symlink_to("../uploads")
    for name in ("IMG_0001.HEIC", "no-extension", ".hidden.jpg", "linked/church.jpg"):
        church.save(f"uploads/{name}", "JPEG", quality=90)
    pillow_heif.from_pillow(church).save("uploads/IMG_0002.HEIC", quality=90)
    tree.save("uploads/tree.png")
    for name in ("damaged.avif", "truncated.tif"):
        path = Path("uploads", name)
        tree.copy().save(path, save_all=True, append_images=[church.copy()])
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    Path("uploads/.DS_Store").write_bytes(b"\0\0\0\1Bud1")
    assert main(["check", "uploads", "--book", str(get_book_path("church"))]) == 1
    output = capsys.readouterr()
    lines = [json.loads(line) for line in output.out.splitlines()]
    assert [(line["file"], line["concepts"], "error" in line) for line in lines] == [
        ("uploads/.DS_Store", [], True),
        ("uploads/.hidden.jpg", ["church"], False),
        ("uploads/IMG_0001.HEIC", ["church"], False),
        ("uploads/IMG_0002.HEIC", ["church"], False),
        ("uploads/damaged.avif", [], True),
        ("uploads/linked/church.jpg", ["church"], False),
        ("uploads/no-extension", ["church"], False),
        ("uploads/tree.png", [], False),
        ("uploads/truncated.tif", [], True),
    ]
    assert "3 of 9 files" in output.err


def test_content_that_the_default_rendering_omits_is_flagged(church_and_tree, mini, books):
    church, tree = church_and_tree
    tree.save("animated.png", save_all=True, append_images=[church])
    transparent = church.copy()
    transparent.putalpha(0)
    transparent.save("transparent.png")
    Image.fromarray(np.asarray(church.convert("L"), np.uint16) * 16).save("12-bit-gray.png")
    high_bytes = Image.fromarray(np.asarray(church) // 16)  # Pillow's decoding of 12-bit RGB values in a 16-bit file
    sources = [Image.open("animated.png"), "transparent.png", "12-bit-gray.png", high_bytes]
    results = saco.check_pictures(mini, books("church"), sources)
    assert [result["concepts"] for result in results] == [["church"]] * len(sources)
