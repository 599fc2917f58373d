"""Rejects a report target that the config does not produce. Snakemake would accept any file that already exists."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from saco.core.errors import SacoError

REPORT_PATTERN = re.compile(
    r"(?:(?P<directory>.*)/)?(?P<name>(?P<kind>tables|figures)/(?P<stem>[^/.]+)\.\w+|index\.html)"
)
PATH_OPTIONS = ("--report", "--configfile", "--configfiles", "--archive")


def check_report_targets(
    arguments: Sequence[str], report_directory: Path, tables: Collection[str], figures: Collection[str]
) -> None:
    """Raise `SacoError` if one of the command line's `arguments` is an unknown report, or is in another directory."""
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        match = REPORT_PATTERN.fullmatch(argument)
        if match is None or previous in PATH_OPTIONS or argument.startswith("-") or "=" in argument:
            continue
        stems = tables if match["kind"] == "tables" else figures
        if match["kind"] and match["stem"] not in stems:
            raise SacoError(f"This config has no {match['name']}. Its {match['kind']} are {', '.join(stems)}.")
        expected_path = report_directory / match["name"]
        if Path(argument).resolve() != expected_path.resolve():
            raise SacoError(f"This config writes its reports to {report_directory}. The target is {expected_path}.")
