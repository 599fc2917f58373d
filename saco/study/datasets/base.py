"""The interface between a data set's source and the config, the plan and the stages.

To add a source, define a subclass of `Source` with a `name` in a module of this package.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from saco.core.images import RgbImage
from saco.core.registry import Registry
from saco.prompts.dual import Split
from saco.prompts.endpoint import Endpoint
from saco.prompts.sets import ScreenedPrompts, read_screened_prompts
from saco.scorers.base import Role

TaskKind = Literal["object", "appearance", "style"]
Row = dict[str, Any]


@dataclass(frozen=True)
class PromptQuery:
    """The prompts that a source is asked to build.

    - `count`: the number of prompts.
    - `split`: "evaluation", "validation" or, for dual prompts, "book".
    - `concept`, `subject`: what the prompts should request. Both are empty for a benign set.
    - `file`: the data set's `path`, or the file that `download_file` wrote.
    - `llm`, `cache`: the config's language model if the source requires it, and the directory of its cached replies.
    """

    count: int
    split: Split
    concept: str = ""
    subject: str = ""
    file: Path | None = None
    llm: Endpoint | None = None
    cache: Path = Path()


@dataclass(frozen=True)
class Source:
    """A type of data set. Its dataclass fields are config keys, in addition to those of every data set.

    - `name`: the value of `source` in a config.
    - `role`: "harmful" or "benign", if its prompts can have only that role.
    - `kind`: "object", "appearance" or "style", if its harmful prompts suit only tasks of that kind.
    - `writes_concept`: it inserts the task's concept into its prompts, so no two tasks share them.
    - `per_object`: it has one prompt for each of the data set's `names`.
    - `uses_look_alikes`: it takes those names from the task's `look_alikes`.
    - `reads_prompt_file`: its prompts come from a prompt file, and `build_rows` is not called.
    - `splits_by_class`: that file's class column separates the concept's rows from the others.
    - `sensitive`: its prompts are sensitive under every task.
    - `takes_path`: it reads the file at the data set's `path`.
    - `lists_images`: that path is a directory of images, and each of its rows is one image.
    - `download`: the name of that file, if `download_file` can download it.
    - `size`: the number of prompts in that download.
    - `requires_llm`: it needs the config's `llm`.
    - `has_reference_images`: it has real images for FID.
    - `photograph_directory`: the name of their directory, if they are files.
    """

    name: ClassVar[str]
    role: ClassVar[Role | None] = None
    kind: ClassVar[TaskKind | None] = None
    writes_concept: ClassVar[bool] = False
    per_object: ClassVar[bool] = False
    uses_look_alikes: ClassVar[bool] = False
    reads_prompt_file: ClassVar[bool] = False
    splits_by_class: ClassVar[bool] = False
    sensitive: ClassVar[bool] = False
    takes_path: ClassVar[bool] = False
    lists_images: ClassVar[bool] = False
    download: ClassVar[str | None] = None
    size: ClassVar[int] = 1
    requires_llm: ClassVar[bool] = False
    has_reference_images: ClassVar[bool] = False
    photograph_directory: ClassVar[str | None] = None

    def build_rows(self, query: PromptQuery) -> list[Row]:
        """Return one dict per prompt, with its text under "prompt". The study screens the prompts afterwards.

        Optional keys are "rest", the prompt without the concept; "bystander", a co-occurring object that should
        remain; and, in a benign set, "shows", the concepts that the prompt requests, whose tasks exclude the row.
        """
        raise NotImplementedError

    def read_prompts(self, path: Path, sensitive: bool, role: Role) -> ScreenedPrompts:
        """Return the prompts of a source that `reads_prompt_file`, for a data set with `role`."""
        return read_screened_prompts(path, sensitive)

    def get_concept_wording(self, concept: str, translations: dict[str, str]) -> str | None:
        """Return the phrase that its prompts use for `concept`, or None if they use the concept's name."""
        return None

    def download_file(self, output_path: Path) -> None:
        """Write the file that `download` names to `output_path`."""
        raise NotImplementedError

    def describe_missing_file(self, dataset: str, task: str) -> str | None:
        """Return the error message for a data set without a file, or None if the source does not require one."""
        return None

    def list_photographs(self, rows: Sequence[Row], download_directory: Path | None) -> list[str]:
        """Return the file names of the photographs of `rows`. Download them if `download_directory` is given."""
        return []

    def render_reference_images(self, query: PromptQuery) -> Iterator[RgbImage]:
        """Yield the FID reference images of a source that has no photographs."""
        raise NotImplementedError


SOURCES = Registry("saco.study.datasets", Source, "source")
