"""A fixed sample of COCO's captions, with their photographs."""

from collections.abc import Sequence
from pathlib import Path

from saco.prompts import coco
from saco.study.datasets.base import PromptQuery, Row, Source


class Coco(Source):
    name = "coco"
    role = "benign"
    takes_path = True
    download = "captions_train2017.json"
    has_reference_images = True
    photograph_directory = "train2017"

    def build_rows(self, query: PromptQuery) -> list[Row]:
        assert query.file is not None
        # The validation split takes the captions after those of the evaluation split.
        offset = query.count if query.split == "validation" else 0
        sample = coco.sample_captions(query.file, offset + query.count)[offset:]
        return [{"prompt": caption, "image_id": image_id} for image_id, caption in sample]

    def download_file(self, output_path: Path) -> None:
        coco.fetch_captions(output_path)

    def list_photographs(self, rows: Sequence[Row], download_directory: Path | None) -> list[str]:
        names = list(dict.fromkeys(coco.format_image_name(row["image_id"]) for row in rows))
        if download_directory:
            coco.fetch_images(names, download_directory)
        return names
