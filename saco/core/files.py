"""Atomic file writes, and file names derived from arbitrary text."""

import hashlib
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from saco.core.errors import SacoError

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block succeeds. If `durable`, it is synced to disk first."""
    final_path = Path(path)
    final_path.parent.mkdir(parents=True, exist_ok=True)
    # The suffix stays last, since libraries choose the file format by it.
    temporary_path = final_path.with_name(f".{final_path.stem[:40]}.{secrets.token_hex(8)}.partial{final_path.suffix}")
    try:
        yield temporary_path
        if durable:
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(final_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(path: Path) -> None:
    """Raise `SacoError` if the file `path` cannot be created. Call it before a long computation; it leaves no file."""
    try:
        if path.is_dir():
            raise SacoError(f"{path} is a directory. Specify a file in it.")
        existing_parent = next(parent for parent in path.absolute().parents if parent.exists())
        tempfile.TemporaryFile(dir=existing_parent).close()
    except OSError as error:
        raise SacoError(f"{path} cannot be written: {error.strerror}.") from None


def write_text(path: PathLike, text: str, durable: bool = True) -> None:
    """Write a UTF-8 file atomically."""
    with write_atomically(path, durable) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def slugify(text: str) -> str:
    """Return a file name for `text`. Different texts get different names."""
    if re.fullmatch(r"[a-z0-9 ]{1,40}", text):
        return text.replace(" ", "_")
    prefix = re.sub("[^a-z0-9]+", "_", text.lower())[:24]
    return f"{prefix}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
