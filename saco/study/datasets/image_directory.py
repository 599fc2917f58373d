"""The source whose prompts and seeds are those of a directory of images."""

from dataclasses import dataclass, replace
from pathlib import Path

from saco.prompts.image_directories import read_image_directory
from saco.prompts.sets import ScreenedPrompts
from saco.scorers.base import Role
from saco.study.datasets.base import Source


@dataclass(frozen=True)
class ImageListing(Source):
    """If only some of the rows have a class, those are harmful and the others benign."""

    name = "images"
    reads_prompt_file = True
    splits_by_class = True
    takes_path = True
    lists_images = True
    photograph_directory = "photographs"

    prompt_file: Path | None = None  # for files that are named <case_number>_<n>.png

    def read_prompts(self, path: Path, sensitive: bool, role: Role) -> ScreenedPrompts:
        screened = read_image_directory(path, self.prompt_file).screen_entries(sensitive)
        if not any(prompt.label for prompt in screened.prompts):
            return screened
        is_harmful = role == "harmful"
        return replace(screened, prompts=[prompt for prompt in screened.prompts if bool(prompt.label) == is_harmful])

    def describe_missing_file(self, dataset: str, task: str) -> str:
        return f"datasets.{dataset}.path must name a directory of images."
