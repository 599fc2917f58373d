"""Downloads and renders the emoji that are the wide dataset's sprites."""

import io
import json
import shutil
import subprocess
import tarfile
from pathlib import Path
from typing import Any

from PIL import Image

from saco.core.errors import SacoError
from saco.mini.wide.objects import OBJECTS
from saco.mini.wide.scenes import ARTISTS, Artwork

PACKAGE_VERSIONS = {"noto": "1.2.9", "twemoji": "1.2.5", "fluent-emoji-flat": "1.2.6"}
RENDERED_SIZE = 192
# Two artists' parachutes carry a person. The dataset has no people, so only this fraction of the height is kept.
_HEIGHT_FRACTIONS = {("noto", "parachute"): 0.64, ("fluent-emoji-flat", "parachute"): 0.66}


def _fetch_icon_set(artist: str, cache_directory: Path) -> dict[str, Any]:
    version = PACKAGE_VERSIONS[artist]
    archive_path = cache_directory / f"iconify-json-{artist}-{version}.tgz"
    if not archive_path.exists():
        if not shutil.which("npm"):
            raise SacoError("Training the wide model fetches its artwork with npm, which is not installed.")
        cache_directory.mkdir(parents=True, exist_ok=True)
        package = f"@iconify-json/{artist}@{version}"
        subprocess.run(["npm", "pack", "--silent", package], cwd=cache_directory, check=True)
    with tarfile.open(archive_path) as archive:
        icons_file = archive.extractfile("package/icons.json")
        assert icons_file is not None
        return json.load(icons_file)


def _render_icon(icon_set: dict[str, Any], icon_name: str, height_fraction: float) -> Image.Image:
    import resvg_py

    icon = icon_set | icon_set["icons"][icon_name]  # the set holds the default width and height
    svg = (
        '<svg xmlns="http://www.w3.org/2000/svg" xmlns:xlink="http://www.w3.org/1999/xlink" '
        f'viewBox="0 0 {icon["width"]} {icon["height"]}" width="{RENDERED_SIZE}" height="{RENDERED_SIZE}">'
        f"{icon['body']}</svg>"
    )
    image = Image.open(io.BytesIO(bytes(resvg_py.svg_to_bytes(svg_string=svg)))).convert("RGBA")
    image = image.crop((0, 0, RENDERED_SIZE, round(height_fraction * RENDERED_SIZE)))
    return image.crop(image.getbbox())


def fetch_artwork(cache_directory: Path) -> Artwork:
    """Render every artist's sprite of every object. Only npm packages that `cache_directory` lacks are downloaded."""
    artwork: Artwork = {name: [] for name in OBJECTS}
    for artist in ARTISTS:
        icon_set = _fetch_icon_set(artist, cache_directory)
        for name, object_class in OBJECTS.items():
            height_fraction = _HEIGHT_FRACTIONS.get((artist, name), 1)
            artwork[name].append(_render_icon(icon_set, object_class.icon_name, height_fraction))
    return artwork
