"""Content hashes of files and directories. A large file's hash is cached until its metadata changes."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from saco.core.files import write_text

SCRATCH_DIRECTORY = Path(".snakemake") / "saco"  # no result depends on its content
MISSING_DIGEST = "missing"
MIN_CACHED_FILE_BYTES = 2**20
TIMESTAMP_RESOLUTION_SECONDS = 2  # of the coarsest file systems; two writes within it may have equal timestamps


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_file_with_cache(path: Path) -> str:
    status = path.stat()
    if status.st_size < MIN_CACHED_FILE_BYTES:
        return _hash_file(path)
    # Unlike mtime, ctime cannot be set to an earlier value, for example by cp -p.
    metadata = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    cache_file = SCRATCH_DIRECTORY / "digests" / hash_text(f"{path.resolve()} {metadata}")
    if cache_file.is_file():
        return cache_file.read_text()
    is_cacheable = time.time() - status.st_ctime > TIMESTAMP_RESOLUTION_SECONDS
    digest = _hash_file(path)
    if is_cacheable:
        with suppress(OSError):
            write_text(cache_file, digest)
    return digest


def list_files(directory: Path) -> list[Path]:
    """List `directory` recursively, except hidden files and `__pycache__`, which change without user action."""
    paths = []
    for parent, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".") and name != "__pycache__"]
        paths += [Path(parent, name) for name in file_names if not name.startswith(".")]
    return sorted(paths)


def compute_digest(path: Path) -> str:
    """Return the SHA-256 of a file, or of the names and digests of a directory's files, or `MISSING_DIGEST`."""
    if path.is_dir():
        return hash_text("".join(f"{compute_digest(file)} {file.relative_to(path)}\n" for file in list_files(path)))
    return _hash_file_with_cache(path) if path.is_file() else MISSING_DIGEST
