"""saco export: writes a study's images as PNG files, and their scores as CSV."""

from pathlib import Path

from saco.cli.common import print_status
from saco.report.export import CSV_FILE_NAME, export_images


def export_results(
    task: str,
    method: str,
    failures_only: bool,
    output_directory: Path,
    results_directory: Path,
    backbone: str | None,
    model_source: str | None,
    device: str | None,
) -> None:
    rows = export_images(
        results_directory, task, method, failures_only, output_directory, backbone, model_source, device
    )
    print_status(f"{rows.file.notna().sum()} images, and {len(rows)} rows in {output_directory / CSV_FILE_NAME}.")
    if sensitive_count := rows.sensitive.sum():
        print_status(f"{sensitive_count} rows are sensitive. Their images are never stored, so they have only scores.")
