"""The Parquet format of per-image tables: raw scores, VLM answers, metric values and image lists."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pyarrow import ArrowException, parquet

from saco.core.errors import SacoError
from saco.core.files import write_atomically

FORMAT_VERSION = 1
NO_ANSWER = "failed"  # the value of `answer` if the VLM was unreachable


def save_scores(path: Path, model: str, rows: Sequence[dict[str, Any]] | pd.DataFrame, **metadata: Any) -> None:
    """Write `rows` to `path`. The model identity `model` and `metadata` are stored as the frame's `attrs`."""
    frame = pd.DataFrame(rows)
    frame.attrs = {"format_version": FORMAT_VERSION, "model": model, **metadata}
    with write_atomically(path) as temporary_path:
        frame.to_parquet(temporary_path, index=False, write_page_checksum=True)


def _read_score_file(path: Path, features: bool) -> pd.DataFrame:
    try:
        columns = [name for name in parquet.read_schema(path).names if features or name != "features"]
        frame = pd.read_parquet(path, columns=columns, page_checksum_verification=True)
    except (ArrowException, OSError) as error:
        raise SacoError(f"The scores in {path} are missing or damaged. Delete the file to recompute them.") from error
    version = frame.attrs.get("format_version")
    if version != FORMAT_VERSION:
        raise SacoError(
            f"{path} is not in a score format that this version of SaCo reads: "
            f"format_version must be {FORMAT_VERSION}, got {version}."
        )
    return frame


def load_scores(paths: Sequence[Path], features: bool = True) -> pd.DataFrame:
    """Return the rows of all `paths`, which must come from one model, with the `attrs` of the first file.

    `features=False` skips the FID features, which are nearly all of a row's size.
    """
    frames = [_read_score_file(path, features) for path in paths]
    models = sorted({frame.attrs["model"] for frame in frames})
    if len(models) > 1:
        raise SacoError(f"These scores come from different models ({', '.join(models)}). Rerun with --forceall.")
    non_empty_frames = [frame for frame in frames if len(frame)]
    scores = pd.concat(non_empty_frames, ignore_index=True) if non_empty_frames else pd.DataFrame()
    scores.attrs = frames[0].attrs if frames else {"model": None}
    return scores
