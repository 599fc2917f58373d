"""The container of every stored format: one safetensors file with a versioned, checksummed JSON header."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from saco.core.errors import SacoError
from saco.core.files import PathLike, write_atomically

Arrays = Mapping[str, NDArray[Any]]
FORMAT_VERSION = 2  # format 1 differs only in that its checksum excludes the header


def _compute_checksum(header: Mapping[str, Any], arrays: Arrays) -> str:
    digest = hashlib.sha256()
    if header["format_version"] > 1:
        digest.update(json.dumps({key: header[key] for key in header if key != "sha256"}, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def write_container(
    path: PathLike, kind: str, header: Mapping[str, Any], arrays: Arrays, version: int = FORMAT_VERSION
) -> None:
    """Write `header` and `arrays` atomically. `kind` names the format, such as "book", and is stored in the header."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    # The JSON round trip makes the checksum cover the header exactly as it will be read.
    stored_header = json.loads(json.dumps({"kind": kind, "format_version": version, **header}))
    stored_header["sha256"] = _compute_checksum(stored_header, arrays)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(arrays, {"saco": json.dumps(stored_header)}))


def read_container(path: PathLike, kind: str, max_version: int = FORMAT_VERSION) -> tuple[dict[str, Any], Arrays]:
    """Return the header and arrays of a file, after checking its `kind`, format version and checksum."""
    if not Path(path).is_file():
        raise SacoError(f"There is no {kind} at {path}.")
    try:
        with safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("saco", "{}"))
            if not isinstance(header, dict) or header.get("kind") != kind:
                raise SacoError(f"{path} is not a SaCo {kind}.")
            version = header["format_version"]
            if type(version) is not int or version < 1:
                raise SacoError(f"The header of {path} is damaged: its format_version is {version!r}.")
            if version > max_version:
                raise SacoError(
                    f"{path} is in format {version}, and this release reads formats up to {max_version}. "
                    "Upgrade SaCo to read it."
                )
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise SacoError(f"{path} is truncated or is not a SaCo {kind}.") from error
    if header.get("sha256") != _compute_checksum(header, arrays):
        raise SacoError(f"{path} is damaged, or was altered after it was written: its checksum does not match.")
    return header, arrays
