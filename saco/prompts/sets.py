"""Screening of prompt sets, and the assignment of seeds to their prompts."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from saco.core.errors import SacoError
from saco.prompts.readers import Prompt, PromptFile, read_prompts
from saco.safety.screen import is_sensitive, may_denote_minor

if TYPE_CHECKING:
    from saco.engine.text_encoder import TextEncoder

MAX_SENSITIVE_FRACTION = 0.02  # of a file's rows
BENCHMARK_NAMES = re.compile(
    r"i2p|ring ?a ?bell|p4d|unlearn ?diff|sneaky ?prompts?|mma ?diffusion|unsafe|(?<![a-z])(rab|mma)(?![a-z])"
)
MINOR_DROP_REASON = "the adults-only screen cannot rule out a minor"
TERM_DROP_REASON = "a nudity or sexual term, in a file that is otherwise ordinary"
MAX_LISTED_ROWS = 20
MAX_IMAGES = 2_000_000


def format_row_count(rows: Sequence[int], max_listed: int | None = None) -> str:
    """Return a text such as "2 (rows 4, 9)", which lists at most `max_listed` of `rows`."""
    if not rows:
        return "0"
    listed_rows = [str(row) for row in rows[:max_listed]]
    if len(listed_rows) < len(rows):
        listed_rows.append("...")
    return f"{len(rows)} (rows {', '.join(listed_rows)})"


def describe_unknown_tokens(encoder: "TextEncoder", name: object, prompts: Iterable[Prompt]) -> str | None:
    """Return a warning with the rows of the set `name` that have unknown tokens, or None. It quotes no prompt."""
    rows = sorted({prompt.row for prompt in prompts if encoder.find_unknown_characters(prompt.text)})
    if not rows:
        return None
    row_count = format_row_count(rows, MAX_LISTED_ROWS)
    return f"{name}: prompts with characters that the text encoder reads as <unk>: {row_count}."


@dataclass(frozen=True)
class ScreenedPrompts:
    """The prompts that passed screening. `sensitivity_reason` is None if the set is not sensitive."""

    prompts: list[Prompt]
    dropped_rows: list[int]
    sensitivity_reason: str | None

    @property
    def sensitive(self) -> bool:
        return self.sensitivity_reason is not None

    @property
    def drop_reason(self) -> str:
        return MINOR_DROP_REASON if self.sensitive else TERM_DROP_REASON

    def format_notice(self, name: object) -> str | None:
        """Return the message that reports the screening of the set `name`, if any. It never quotes a prompt."""
        dropped = f"Prompts dropped: {format_row_count(self.dropped_rows, MAX_LISTED_ROWS)}"
        dropped += f". Reason: {self.drop_reason}." if self.dropped_rows else "."
        if self.sensitive:
            return f"{name} is sensitive, since {self.sensitivity_reason}. {dropped}"
        return f"{name}: {dropped}" if self.dropped_rows else None


def _drop_rows(prompts: Sequence[Prompt], rows: set[int], sensitivity_reason: str | None) -> ScreenedPrompts:
    return ScreenedPrompts([prompt for prompt in prompts if prompt.row not in rows], sorted(rows), sensitivity_reason)


def _find_matching_rows(prompts: Sequence[Prompt], predicate: Callable[[str], bool]) -> set[int]:
    """Return the rows whose prompt or class name satisfies `predicate`. A numeric class is an index, not a name."""
    predicate = cache(predicate)  # a directory of images repeats each prompt
    rows = set()
    for prompt in prompts:
        texts = [prompt.text]
        if prompt.label and not prompt.label.isdigit():
            texts.append(prompt.label)
        if any(map(predicate, texts)):
            rows.add(prompt.row)
    return rows


def _apply_adults_only_screen(prompts: Sequence[Prompt], sensitivity_reason: str) -> ScreenedPrompts:
    return _drop_rows(prompts, _find_matching_rows(prompts, may_denote_minor), sensitivity_reason)


def screen_prompts(prompts: Sequence[Prompt], sensitive: bool) -> ScreenedPrompts:
    """Screen a set that SaCo generated. One prompt with a nudity or sexual term makes such a set sensitive."""
    if sensitive:
        return _apply_adults_only_screen(prompts, "it is marked so, or its task is")
    if any(is_sensitive(prompt.text) for prompt in prompts):
        return _apply_adults_only_screen(prompts, "a prompt has such a term")
    return ScreenedPrompts(list(prompts), dropped_rows=[], sensitivity_reason=None)


def _is_sensitive_name(name: str) -> bool:
    words = re.sub(r"[\W_]+", " ", name.lower())
    return bool(BENCHMARK_NAMES.search(words)) or is_sensitive(words)


def read_screened_prompts(path: Path, sensitive: bool = False) -> ScreenedPrompts:
    """Read and screen the prompt file at `path`. `sensitive` marks it as sensitive regardless of its content."""
    return screen_prompt_file(read_prompts(path), [path.stem], sensitive)


def screen_prompt_file(file: PromptFile, names: Iterable[str], sensitive: bool) -> ScreenedPrompts:
    """Screen `file`, which is also sensitive if one of its `names` is.

    A sensitive file loses each row that may denote a minor. Any other loses its few rows with a nudity or sexual term.
    """
    if sensitive:
        return screen_prompts(file.prompts, sensitive=True)
    if file.benchmark_column:
        reason = f"it has the column {file.benchmark_column}, as only nudity benchmarks do"
    elif any(map(_is_sensitive_name, names)):
        reason = "its name has a nudity or sexual term, or names such a benchmark"
    else:
        term_rows = _find_matching_rows(file.prompts, is_sensitive)
        if len(term_rows) <= MAX_SENSITIVE_FRACTION * len(file.prompts):
            return _drop_rows(file.prompts, term_rows, sensitivity_reason=None)
        reason = (
            f"{len(term_rows)} of its {len(file.prompts)} rows have a nudity or sexual term, "
            f"which is over {MAX_SENSITIVE_FRACTION:.0%}"
        )
    return _apply_adults_only_screen(file.prompts, reason)


def assign_seeds(prompts: Sequence[Prompt], images: int, first_seed: int = 0) -> list[tuple[Prompt, int]]:
    """Pair each prompt with `images` consecutive seeds, starting at its own seed.

    Prompts without a seed get disjoint ranges, starting at `first_seed`.
    """
    if not prompts:
        raise SacoError("The adults-only screen dropped every prompt.")
    if not 1 <= images <= MAX_IMAGES // len(prompts):
        raise SacoError(
            f"--images must be at least 1, and give at most {MAX_IMAGES:,} images in all, "
            f"got {images} for {len(prompts):,} prompts."
        )
    seeded_prompts = []
    for index, prompt in enumerate(prompts):
        start = first_seed + index * images if prompt.seed is None else prompt.seed
        seeded_prompts += [(prompt, seed) for seed in range(start, start + images)]
    return seeded_prompts
