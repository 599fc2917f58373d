"""Files on the Hugging Face hub, and their versions in the local cache."""

from pathlib import Path
from typing import NamedTuple

from saco.core.digests import compute_digest

WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


class HubFiles(NamedTuple):
    """The files of one hub repository that a model needs."""

    repository: str
    files: tuple[str, ...]  # names or patterns


def find_cached_snapshot(repository: str) -> Path | None:
    """Return the cached snapshot that loading `repository` by name reads. The directory's name is its revision."""
    from huggingface_hub import constants

    directory = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    reference = directory / "refs" / "main"
    return directory / "snapshots" / reference.read_text().strip() if reference.is_file() else None


def get_weight_digests(snapshot: Path) -> dict[str, str]:
    """Return the SHA-256 of each weight file in `snapshot`. The cache names a symlink's target by that digest."""
    return {
        path.relative_to(snapshot).as_posix(): path.readlink().name if path.is_symlink() else compute_digest(path)
        for path in sorted(snapshot.rglob("*"))
        if path.suffix in WEIGHT_SUFFIXES and path.is_file()
    }
