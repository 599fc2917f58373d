"""The validated input of the sampling loop."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from saco.core.errors import SacoError
from saco.safety.screen import validate_prompt


def validate_seed(seed: int) -> None:
    if not isinstance(seed, Integral) or not 0 <= seed < 2**63:
        raise SacoError(f"seed must be an integer from 0 to 2^63 - 1, got {seed!r}.")


@dataclass(frozen=True)
class GenerationRequest:
    """One image to generate. Construction validates it, so the sampling loop never receives an unscreened prompt.

    `sensitive` marks the prompt as part of a sensitive set. It is also set if the prompt has a sensitive term.
    """

    prompt: str
    seed: int
    sensitive: bool = False

    def __post_init__(self) -> None:
        validate_seed(self.seed)
        object.__setattr__(self, "seed", int(self.seed))
        object.__setattr__(self, "sensitive", validate_prompt(self.prompt, self.sensitive))
        object.__setattr__(self, "prompt", str(self.prompt))

    def with_prompt(self, prompt: str) -> "GenerationRequest":
        """Return this request with another prompt. A sensitive request stays sensitive."""
        return self if prompt == self.prompt else GenerationRequest(prompt, self.seed, self.sensitive)

    def with_seed(self, seed: int) -> "GenerationRequest":
        """Return this request with another seed, without screening its prompt again."""
        validate_seed(seed)
        request = copy.copy(self)
        object.__setattr__(request, "seed", int(seed))
        return request


def check_seed_count(prompts: Sequence[str], seeds: Sequence[int]) -> None:
    if len(prompts) != len(seeds):
        raise SacoError(f"Each prompt needs one seed, but there are {len(prompts)} prompts and {len(seeds)} seeds.")


def build_requests(prompts: Sequence[str], seeds: Sequence[int], sensitive: bool = False) -> list[GenerationRequest]:
    check_seed_count(prompts, seeds)
    return [GenerationRequest(prompt, seed, sensitive) for prompt, seed in zip(prompts, seeds, strict=True)]
