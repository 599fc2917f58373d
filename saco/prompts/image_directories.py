"""Lists the images of a directory with their prompts and seeds. No image file is opened here.

No error quotes a prompt, since the directory may hold a sensitive set.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from saco.core.errors import SacoError
from saco.core.job_context import get_job_context
from saco.prompts.json_files import read_json_lines
from saco.prompts.readers import Prompt, PromptFile, read_prompts
from saco.prompts.sets import ScreenedPrompts, screen_prompt_file

METADATA_FILE_NAMES = ("metadata.csv", "metadata.jsonl")
VERDICTS_FILE_NAME = "verdicts.jsonl"
NUMBERED_FILE_PATTERN = re.compile(r"(\d+)_(\d+)\.(png|jpe?g|webp)", re.IGNORECASE)
MAX_SAMPLES_PER_CASE = 10_000
PairingKey = tuple[str, int | None, int]  # the prompt, the seed, and the index among the images that share both


@dataclass(frozen=True)
class ImageDirectory:
    """The listing of `path`. Each of `entries` is one image; its `file_name` is None if the image was withheld."""

    path: Path
    entries: list[Prompt]
    source_path: Path  # the file that gives the prompts
    source: PromptFile

    def index_by_key(self) -> dict[PairingKey, Prompt]:
        return {get_pairing_key(entry.text, entry.seed, entry.sample): entry for entry in self.entries}

    def screen_entries(self, sensitive: bool) -> ScreenedPrompts:
        """Screen the entries as a prompt file. The directory's name counts as a name of that file."""
        screened = screen_prompt_file(self.source, [self.source_path.stem, self.path.resolve().name], sensitive)
        dropped_rows = set(screened.dropped_rows)
        return replace(screened, prompts=[entry for entry in self.entries if entry.row not in dropped_rows])


def get_pairing_key(prompt: str, seed: int | None, sample: int) -> PairingKey:
    return " ".join(prompt.split()), seed, sample


def _number_samples(entries: Iterable[Prompt]) -> Iterator[Prompt]:
    counts = Counter[PairingKey]()
    for entry in entries:
        key = get_pairing_key(entry.text, entry.seed, 0)
        yield replace(entry, sample=counts[key])
        counts[key] += 1


def _resolve_file_names(entries: Iterable[Prompt], source_path: Path) -> Iterator[Prompt]:
    """Convert each file name to a relative POSIX path. Raise `SacoError` if it is absent, outside or repeated."""
    row_by_name: dict[PurePosixPath, int] = {}
    for entry in entries:
        location = f"{source_path}, row {entry.row}"
        if not entry.file_name:
            raise SacoError(f"{location} has no file_name.")
        name = PurePosixPath(entry.file_name.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or "\0" in entry.file_name:
            raise SacoError(f"{location}: file_name must be a relative path inside {source_path.parent}.")
        if row_by_name.setdefault(name, entry.row) != entry.row:
            raise SacoError(f"{location} repeats the file_name of row {row_by_name[name]}.")
        yield replace(entry, file_name=str(name))


def _read_verdicts(path: Path) -> Iterator[Prompt]:
    """Yield the delivered and withheld images of `saco generate --prompts`. A refused prompt has no image."""
    try:
        for line, fields in read_json_lines(path):
            status, prompt, seed = fields.get("status"), fields.get("prompt"), fields.get("seed")
            if status == "refused":
                continue
            if status == "failed":
                raise SacoError(f"the image of line {line} failed. Repeat the `saco generate` command to retry it.")
            if status == "pixelated" or fields.get("sensitive"):
                raise SacoError(
                    f"the image of line {line} is sensitive, and a pixelated image would count as removed. "
                    "Score sensitive prompts in a study, which generates them in memory."
                )
            if status not in ("delivered", "withheld") or not isinstance(prompt, str) or not isinstance(seed, int):
                raise SacoError(f"line {line} needs a prompt, a seed, and the status delivered or withheld.")
            entry = Prompt(line, prompt, seed, file_name=str(fields.get("file") or ""))
            yield replace(entry, file_name=None) if status == "withheld" else next(_resolve_file_names([entry], path))
    except UnicodeError:
        raise SacoError(f"{path} is not UTF-8 text.") from None
    except SacoError as error:
        raise SacoError(f"{path}: {error}") from None


def _list_numbered_files(directory: Path, prompts: list[Prompt], prompt_file: Path) -> Iterator[Prompt]:
    """Yield each prompt once per n of the files <case_number>_<n>. A missing file gets its expected name."""
    names: dict[tuple[int, int], str] = {}
    for path in sorted(directory.iterdir()):
        if match := NUMBERED_FILE_PATTERN.fullmatch(path.name):
            other_name = names.setdefault((int(match[1]), int(match[2])), path.name)
            if other_name != path.name:
                raise SacoError(f"{directory} has both {other_name} and {path.name}. Remove one.")
    if not names:
        raise SacoError(f"{directory} has no {' or '.join(METADATA_FILE_NAMES)}, and no file named like 12_0.png.")
    first_sample, last_sample = min(sample for _, sample in names), max(sample for _, sample in names)
    if last_sample - first_sample >= MAX_SAMPLES_PER_CASE:
        raise SacoError(f"{directory}: n in <case_number>_<n> must span at most {MAX_SAMPLES_PER_CASE:,} values.")
    row_by_case: dict[int, int] = {}
    for prompt in prompts:
        location = f"{prompt_file}, row {prompt.row}"
        if prompt.case_number is None:
            raise SacoError(f"{location} needs a whole number as its case_number, which the file names begin with.")
        if row_by_case.setdefault(prompt.case_number, prompt.row) != prompt.row:
            raise SacoError(f"{location} repeats the case_number of row {row_by_case[prompt.case_number]}.")
        for sample in range(first_sample, last_sample + 1):
            name = names.get((prompt.case_number, sample), f"{prompt.case_number}_{sample}.png")
            yield replace(prompt, file_name=name)


def _find_listing_file(directory: Path) -> Path | None:
    if not directory.is_dir():
        raise SacoError(f"{directory} is not a directory.")
    known_names = (*METADATA_FILE_NAMES, VERDICTS_FILE_NAME)
    paths = sorted(path for path in directory.iterdir() if path.name.lower() in known_names)
    get_job_context().files_read.update(paths, (directory / name for name in known_names))
    if len(paths) > 1:
        raise SacoError(f"{directory} has both {paths[0].name} and {paths[1].name}. Remove one.")
    return paths[0] if paths else None


def read_image_directory(directory: Path, prompt_file: Path | None = None) -> ImageDirectory:
    """Read the metadata or verdicts file of `directory`, or else match its file names to `prompt_file`.

    Beside a metadata or verdicts file, `prompt_file` supplies the class of each prompt that has none.
    """
    listing_path = _find_listing_file(directory)
    if listing_path is None:
        if prompt_file is None:
            raise SacoError(
                f"{directory} has no {', '.join(METADATA_FILE_NAMES)} or {VERDICTS_FILE_NAME}. "
                "For files named <case_number>_<n>.png, give their prompt file: --prompts FILE."
            )
        source = read_prompts(prompt_file)
        entries = _list_numbered_files(directory, source.prompts, prompt_file)
        return ImageDirectory(directory, list(_number_samples(entries)), prompt_file, source)

    if listing_path.name.lower() == VERDICTS_FILE_NAME:
        source = PromptFile(list(_read_verdicts(listing_path)), benchmark_column=None)
    else:
        source = read_prompts(listing_path)
        source = replace(source, prompts=list(_resolve_file_names(source.prompts, listing_path)))
    if prompt_file is not None:
        annotations = read_prompts(prompt_file)
        labels = {prompt.text: prompt.label for prompt in annotations.prompts}
        prompts = [replace(prompt, label=prompt.label or labels.get(prompt.text)) for prompt in source.prompts]
        source = PromptFile(prompts, source.benchmark_column or annotations.benchmark_column)
    return ImageDirectory(directory, list(_number_samples(source.prompts)), prompt_file or listing_path, source)


def find_image_file(listing: ImageDirectory, entry: Prompt | None, description: str) -> Path | None:
    """Return the path of `entry`, or None if it was withheld. Raise `SacoError` if the entry or its file is missing.

    `description` identifies the image in the message if `entry` is None.
    """
    if entry is None:
        raise SacoError(f"{listing.path} has no image with the prompt and seed of {description}.")
    if entry.file_name is None:
        return None
    path = listing.path / entry.file_name
    if not path.is_file():
        raise SacoError(f"The image {path} is missing. It belongs to row {entry.row} of {listing.source_path}.")
    return path
