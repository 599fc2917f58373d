"""The file digests that staleness checks compare. tests/workflow/test_staleness.py tests whole runs."""

import os

from saco.core import digests


def test_large_file_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    hashed_paths, hash_file, weights = [], digests._hash_file, tmp_path / "weights"

    def record_and_hash(path):
        hashed_paths.append(path)
        return hash_file(path)

    def write_with_old_mtime(character):
        weights.write_text(character * digests.MIN_CACHED_FILE_BYTES)
        os.utime(weights, (0, 0))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digests, "_hash_file", record_and_hash)
    monkeypatch.setattr(digests, "TIMESTAMP_RESOLUTION_SECONDS", -1)
    write_with_old_mtime("a")
    first_digest = digests.compute_digest(weights)
    assert digests.compute_digest(weights) == first_digest and len(hashed_paths) == 1
    write_with_old_mtime("b")
    assert digests.compute_digest(weights) != first_digest
