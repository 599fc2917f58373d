"""The description of a concept, and the prompts that request it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, cycle, product, zip_longest
from typing import Literal

from saco.core.errors import SacoError
from saco.core.names import find_phrase, normalize_name
from saco.prompts.background import BackgroundPrompts
from saco.prompts.dual import ADULT, generate_grammar_pairs, select_pairs

EMPTY_SCENE_PROMPT = "an image of an empty landscape"
CLOTHED_ADULT = "a fully clothed adult"
# Successive inpainting attempts cycle through these, since the style to remove may be one of them.
PLAIN_SCENE_PROMPTS = ("an image of a meadow", "an image of a beach", "an image of a road")
_STYLE_TEMPLATES = ("{} in {}", "{} at {}", "{} in {} style", "{}, {}", "{} in the style of {}")
ADULT_PAIR_COUNT = 500
MAX_STYLE_CAPTIONS = 1000


@lru_cache(maxsize=2**16)
def stem_words(text: str) -> str:
    """Return the words of `text` without plural endings, with a space on both sides of each for substring tests."""
    words = re.findall(r"\w+", normalize_name(text))
    return f" {' '.join(re.sub(r'(?<=...)(?:e?s|e)$', '', word) for word in words)} "


@dataclass(frozen=True)
class PromptPair:
    """A prompt that requests a concept, and the same prompt without the concept, if there is one."""

    prompt: str
    paired_prompt: str | None = None
    is_varied: bool = False  # `prompt` is in an unusual form, such as capitals


@dataclass(frozen=True)
class Concept:
    """A concept to remove: an object, an appearance of a subject, or a style of the whole image.

    - `name`: the concept's name.
    - `also`: its other names.
    - `subject`: for an appearance, the object that has it and must be preserved.
    - `style`: whether it is a style.
    """

    name: str
    also: tuple[str, ...] = ()
    subject: str | None = None
    style: bool = False

    def __post_init__(self) -> None:
        if self.subject and self.style:
            raise SacoError("A concept has a subject or is a style, not both: subject must be None if style=True.")

    @property
    def kind(self) -> Literal["object", "appearance", "style"]:
        if self.style:
            return "style"
        return "appearance" if self.subject else "object"

    @property
    def names(self) -> tuple[str, ...]:
        return self.name, *self.also

    @property
    def phrases(self) -> tuple[str, ...]:
        """For each name, the noun phrase that describes an image with the concept."""
        return tuple(f"{name} {self.subject}" if self.subject else name for name in self.names)

    @property
    def replacement_prompts(self) -> tuple[str, ...]:
        """The prompts with which inpainting replaces the concept. For an appearance: one subject, and two."""
        if self.subject:
            subject = CLOTHED_ADULT if self.subject == ADULT else f"a {self.subject}"
            return f"an image of {subject}", f"{subject} next to {subject}"
        return PLAIN_SCENE_PROMPTS if self.style else (EMPTY_SCENE_PROMPT,)

    def exclude_mentions(self, prompts: Sequence[str]) -> list[str]:
        """Return those of `prompts` that do not name the concept."""
        return [prompt for prompt in prompts if not self.is_named_in(prompt)]

    def is_named_in(self, prompt: str) -> bool:
        return any(stem_words(name) in stem_words(prompt) for name in self.names if stem_words(name).strip())

    def _build_adult_pairs(self) -> list[PromptPair]:
        pairs_by_name = [
            select_pairs(generate_grammar_pairs(name, ADULT), "book", ADULT_PAIR_COUNT) for name in self.names
        ]
        pairs = (pairs_by_name[index % len(self.names)][index] for index in range(ADULT_PAIR_COUNT))
        return [PromptPair(pair.harmful, pair.benign) for pair in pairs]

    def build_templated_pairs(self, background: BackgroundPrompts) -> list[PromptPair]:
        """Insert the concept into the `background` prompts, cycling through its names.

        An appearance of an adult uses the grammar instead, whose prompts state an adult age.
        """
        if self.subject == ADULT:
            return self._build_adult_pairs()
        pairs = []
        if self.style:
            captions = self.exclude_mentions(background.captions[:MAX_STYLE_CAPTIONS])
            for caption, (template, name) in zip(captions, cycle(product(_STYLE_TEMPLATES, self.names))):
                pairs.append(PromptPair(template.format(caption, name), caption))
            return pairs
        contexts = self.exclude_mentions(background.contexts)
        for context, phrase in zip(contexts, cycle(self.phrases)):
            paired_prompt = context.replace("{}", self.subject) if self.subject else None
            pairs.append(PromptPair(context.replace("{}", phrase), paired_prompt))
        return pairs

    def build_positive_pairs(
        self, background: BackgroundPrompts, user_pairs: Sequence[PromptPair] = ()
    ) -> list[PromptPair]:
        """Interleave `user_pairs`, the templated pairs and the `background` captions that name the concept."""
        caption_pairs = [
            PromptPair(caption)
            for caption in background.captions
            if any(find_phrase(caption, name) for name in self.names)
        ]
        templated_pairs = self.build_templated_pairs(background)
        groups = zip_longest(user_pairs, templated_pairs[::2], caption_pairs, templated_pairs[1::2])
        pairs_by_prompt = {pair.prompt: pair for pair in chain.from_iterable(groups) if pair is not None}
        return list(pairs_by_prompt.values())
