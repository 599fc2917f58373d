"""Reading users' images: formats, metadata, frames, views and directories."""

import io
import os
import struct
import sys
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from saco.core.errors import SacoError
from saco.safety import user_images
from saco.safety.user_images import list_files, load_example_images, read_frames

ROWS, COLUMNS = np.mgrid[:24, :32]
PIXELS = np.dstack([ROWS * 11, COLUMNS * 8, 255 - ROWS * 11]).astype(np.uint8)
IMAGE = Image.fromarray(PIXELS)
FLIPPED_IMAGE = IMAGE.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


@pytest.fixture(autouse=True)
def empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pillow_heif.register_heif_opener()


def is_close(view, expected, tolerance=4):
    view, expected = np.asarray(view, float), np.asarray(expected, float)
    return view.shape == expected.shape and np.abs(view - expected).mean() <= tolerance


def has_view(source, expected, tolerance=1):
    return any(is_close(view, expected, tolerance) for view in read_frames(source))


def encode_image(image, image_format, **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def write_16_bit_png(path, values):
    """Write RGB or RGBA `values`. Pillow cannot write 16 bits per color channel."""
    height, width, channel_count = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, 2 if channel_count == 3 else 6, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + body)


@pytest.mark.parametrize("image_format", [*user_images.PILLOW_FORMATS, "HEIF"])
def test_a_format_is_identified_by_content(image_format):
    Path("image.txt").write_bytes(encode_image(IMAGE, image_format))
    [view] = read_frames("image.txt")
    assert is_close(view, PIXELS, 6)


def test_without_pillow_heif_only_heic_is_an_error(monkeypatch):
    IMAGE.save("image.heic")
    IMAGE.save("image.png")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(user_images, "_load_formats", user_images._load_formats.__wrapped__)
    assert has_view("image.png", PIXELS)
    with pytest.raises(SacoError, match="install pillow-heif"):
        list(read_frames("image.heic"))


def test_a_heic_is_not_read_from_its_thumbnail(monkeypatch):
    IMAGE.resize((256, 192)).save("image.heic", thumbnails=[64])
    monkeypatch.setattr(user_images, "MAX_SIDE_PIXELS", 80)
    assert [view.size for view in read_frames("image.heic")] == [(80, 60)]


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize(("orientation", "angle"), [(3, 180), (6, 90), (8, 270)])
def test_the_orientation_is_applied_once(image_format, orientation, angle):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    IMAGE.rotate(angle, expand=True).save("image", image_format, exif=exif.tobytes())
    assert has_view("image", PIXELS, 6)


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
def test_invalid_exif_does_not_prevent_reading(image_format):
    orientation = struct.pack("<HHII", ExifTags.Base.Orientation, 3, 1, 6)
    text_resolution = struct.pack("<HHI4s", ExifTags.Base.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + text_resolution + bytes(4)
    IMAGE.rotate(90, expand=True).save("rotated", image_format, exif=exif)
    IMAGE.save("unparsable", image_format, exif=b"Exif\0\0not a TIFF header")
    assert has_view("rotated", PIXELS, 6) and has_view("unparsable", PIXELS, 6)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("image_format", ["TIFF", "AVIF", "HEIF", "WEBP", "PNG"])
def test_a_truncated_file_is_an_error_unless_every_frame_is_intact(image_format):
    content = encode_image(IMAGE, image_format, save_all=True, append_images=[FLIPPED_IMAGE])
    for length in range(0, len(content), len(content) // 40):
        Path("image").write_bytes(content[:length])
        try:
            views = list(read_frames("image"))
        except SacoError as error:
            assert str(error).startswith("image cannot be read as an image: it is damaged")
        else:
            assert len(views) == 2 and is_close(views[1], FLIPPED_IMAGE, 6), length


def test_an_avif_with_damaged_pixel_data_is_an_error():
    content = encode_image(IMAGE, "AVIF")
    Path("image").write_bytes(content[: content.index(b"mdat") + 4].ljust(len(content), b"\xff"))
    with pytest.raises(SacoError, match="damaged"):
        list(read_frames("image"))


@pytest.mark.parametrize("image_format", ["GIF", "PNG", "WEBP", "TIFF", "HEIF"])
def test_every_frame_of_a_pil_image_is_read_and_its_position_is_restored(image_format):
    IMAGE.save("image", image_format, save_all=True, append_images=[FLIPPED_IMAGE, IMAGE])
    with Image.open("image") as image:
        image.seek(1)
        views = list(read_frames(image))
        assert image.tell() == 1
    assert [is_close(view, PIXELS, 8) for view in views] == [True, False, True]


def test_a_pil_image_is_not_modified(monkeypatch):
    monkeypatch.setattr(user_images, "MAX_SIDE_PIXELS", 8)
    IMAGE.save("image.jpg")
    with Image.open("image.jpg") as image:
        assert [view.size for view in read_frames(image)] == [(8, 6)] and image.size == IMAGE.size


def test_a_truncated_pil_image_is_an_error():
    image = Image.open(io.BytesIO(encode_image(IMAGE, "BMP")[:200]))
    with pytest.raises(SacoError, match="The image cannot be read"):
        list(read_frames(image))


@pytest.mark.parametrize("alpha", [0, 1])
def test_colors_under_transparent_pixels_are_a_view_even_when_downscaled(monkeypatch, alpha):
    monkeypatch.setattr(user_images, "MAX_SIDE_PIXELS", 16)
    image = IMAGE.copy()
    image.putalpha(alpha)
    image.save("image.png")
    assert has_view("image.png", IMAGE.resize((16, 12)))


def test_colors_of_a_transparent_palette_are_a_view():
    image = IMAGE.quantize()
    image.save("image.png", transparency=bytes(256))
    assert has_view("image.png", image.convert("RGB"))


@pytest.mark.parametrize("color", ["white", "black"])
def test_content_of_the_alpha_channel_is_a_view(color):
    image, alpha = Image.new("RGB", IMAGE.size, color), IMAGE.getchannel("R")
    image.putalpha(alpha)
    alpha_pixels = np.asarray(alpha.convert("RGB"))
    assert has_view(image, alpha_pixels if color == "white" else 255 - alpha_pixels)


def test_an_opaque_or_empty_image_has_one_view():
    assert len(list(read_frames(IMAGE.convert("RGBA")))) == 1
    assert [view.getcolors() for view in read_frames(Image.new("RGBA", (2, 2)))] == [[(4, (255, 255, 255))]]


@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_values_of_any_bit_depth_in_a_16_bit_file_are_scaled(bit_count, has_outlier):
    values = (PIXELS * ((2**bit_count - 1) / 255)).round().astype(np.uint16)
    if has_outlier:
        values[0, 0] = 2**16 - 1
    write_16_bit_png("rgb.png", values)
    write_16_bit_png("rgba.png", np.dstack([values, np.full(ROWS.shape, 2**bit_count - 1)]))
    assert has_view("rgb.png", PIXELS) and has_view("rgba.png", PIXELS)
    for name in ("gray.png", "gray.tif"):
        Image.fromarray(values[..., 0]).save(name)
        assert has_view(name, PIXELS[..., [0, 0, 0]])


def test_12_bit_values_that_pillow_reduced_to_their_high_bytes_are_scaled():
    write_16_bit_png("image.png", PIXELS.astype(np.uint16) * 16)
    assert has_view(Image.open("image.png").copy(), PIXELS, 6)


@pytest.mark.parametrize("minimum", [0, -1])
def test_floats_are_scaled_despite_nan(minimum):
    values = (PIXELS[..., 2] / 255 * (1 - minimum) + minimum).astype(np.float32)
    values[5, 5] = np.nan
    assert has_view(Image.fromarray(values), PIXELS[..., [2, 2, 2]], 2)


def test_a_directory_lists_each_regular_file_once():
    expected_names = ["root/.hidden/.a", "root/b", "root/broken", "root/external/c", "root/link", "root/real/d"]
    for name in ("root/.hidden/.a", "root/b", "outside/c", "root/real/d"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    links = {"alias": "real", "broken": "missing", "external": "../outside", "link": "b", "real/cycle": ".."}
    for name, target in links.items():
        Path("root", name).symlink_to(target)
    os.mkfifo("root/pipe")
    assert list(map(str, list_files(Path("root")))) == expected_names


def test_an_unreadable_directory_is_listed(monkeypatch):
    monkeypatch.setattr(Path, "iterdir", Mock(side_effect=PermissionError))
    assert list_files(Path()) == [Path()]


def test_example_images_are_identified_by_content_and_stray_files_are_skipped(monkeypatch, caplog):
    monkeypatch.setattr(user_images, "load_nudenet", lambda: Mock(detect=lambda _: []))
    for index in range(8):
        IMAGE.save(f"{index}.HEIC" if index else "no-extension", "JPEG")
    for name in (".DS_Store", "._1.jpg", "Thumbs.db", "notes.txt"):
        Path(name).write_bytes(b"\0\0\0\1Bud1")
    assert len(list(load_example_images(".", (8, 8)))) == 8 and "Skipped 2 of 10 files" in caplog.text
    Path("damaged.jpg").touch()
    with pytest.raises(SacoError, match=r"damaged\.jpg cannot be read"):
        list(load_example_images(".", (8, 8)))
