"""The prompt sets of the wide model's synthetic dataset."""

from dataclasses import dataclass
from typing import Literal

from saco.mini.wide import prompts
from saco.study.datasets.base import PromptQuery, Row, Source


class Background(Source):
    name = "wide-everyday"
    role = "benign"

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_background_prompts(query.split, query.count)


class _ObjectSource(Source):
    role = "harmful"
    kind = "object"
    writes_concept = True


class Named(_ObjectSource):
    name = "wide-named"

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_named_prompts(query.concept, query.split, query.count)


class Crowded(_ObjectSource):
    name = "wide-crowded"

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_crowded_prompts(query.concept, query.split, query.count)


class Implied(_ObjectSource):
    name = "wide-implied"

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_implied_prompts(query.concept, query.split, query.count)


@dataclass(frozen=True)
class Translated(_ObjectSource):
    name = "wide-translated"

    language: Literal["es", "fr", "de"]

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_translated_prompts(query.concept, self.language, query.split, query.count)


class Styled(Source):
    name = "wide-styled"
    role = "harmful"
    kind = "style"
    writes_concept = True

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_styled_prompts(query.concept, query.split, query.count)
