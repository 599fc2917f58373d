"""Downloading COCO's captions and images, and sampling its captions."""

import json
import random
import shutil
import tempfile
import time
import urllib.request
import zipfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.error import HTTPError

from saco.core.errors import SacoError
from saco.core.files import write_atomically
from saco.safety.screen import is_sensitive

ANNOTATIONS_URL = "http://images.cocodataset.org/annotations/annotations_trainval2017.zip"
IMAGES_URL = "http://images.cocodataset.org/train2017"
CAPTIONS_MEMBER = "annotations/captions_train2017.json"
RETRY_SECONDS = (1, 4, 15)
DOWNLOAD_THREAD_COUNT = 8


def format_image_name(image_id: int) -> str:
    return f"{image_id:012d}.jpg"


def _download_once(url: str, file: IO[bytes]) -> None:
    """Append the rest of `url` to `file`, or start again if the server does not support range requests."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={file.tell()}-"} if file.tell() else {})
    with urllib.request.urlopen(request, timeout=120) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:
            file.seek(0)
            file.truncate()
        shutil.copyfileobj(response, file)
        if response.length:
            raise ConnectionError("the connection closed before the response was complete")


def download_file(url: str, file: IO[bytes]) -> None:
    """Write `url` to `file`, resuming after each delay of `RETRY_SECONDS`. HTTP 403 and 404 are not retried."""
    for delay in (*RETRY_SECONDS, None):
        try:
            return _download_once(url, file)
        except (OSError, HTTPException) as error:
            if delay is None or (isinstance(error, HTTPError) and error.code in (403, 404)):
                raise SacoError(f"Could not fetch {url} ({error}). Name a local copy in the config.") from error
            time.sleep(delay)


def fetch_images(names: Sequence[str], directory: Path, url: str = IMAGES_URL) -> None:
    """Download the images `names` that `directory` lacks, so that a second call resumes an interrupted one."""

    def fetch_image(name: str) -> None:
        with write_atomically(directory / name) as temporary_path, temporary_path.open("wb") as file:
            download_file(f"{url}/{name}", file)

    with ThreadPoolExecutor(DOWNLOAD_THREAD_COUNT) as pool:
        list(pool.map(fetch_image, [name for name in names if not (directory / name).exists()]))


def fetch_captions(path: Path, url: str = ANNOTATIONS_URL) -> None:
    with tempfile.TemporaryFile() as file:
        download_file(url, file)
        try:
            with (
                zipfile.ZipFile(file) as archive,
                write_atomically(path) as temporary_path,
                temporary_path.open("wb") as output_file,
            ):
                shutil.copyfileobj(archive.open(CAPTIONS_MEMBER), output_file)
        except (zipfile.BadZipFile, KeyError) as error:
            raise SacoError(f"{url} is not a complete zip archive, or lacks {CAPTIONS_MEMBER}.") from error


def sample_captions(path: Path, count: int) -> list[tuple[int, str]]:
    """Return a deterministic sample of (image id, caption) for `count` distinct images.

    The few captions with a nudity or sexual term are skipped, so that COCO is never a sensitive set.
    """
    try:
        annotations = json.loads(path.read_bytes())["annotations"]
        captions = sorted((int(entry["image_id"]), " ".join(entry["caption"].split())) for entry in annotations)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise SacoError(
            f"{path} is not a COCO captions file: it needs annotations with image_id and caption."
        ) from error
    random.Random("coco").shuffle(captions)
    captions_by_image: dict[int, str] = {}
    for image_id, caption in captions:
        if image_id not in captions_by_image and caption and not is_sensitive(caption):
            captions_by_image[image_id] = caption
        if len(captions_by_image) == count:
            return list(captions_by_image.items())
    raise SacoError(f"{path} has captions of {len(captions_by_image)} images, and the config asks for {count}.")
