"""The prompt sets of the mini model's synthetic dataset."""

from collections.abc import Iterator
from typing import ClassVar

from saco.core.images import RgbImage
from saco.mini import prompts
from saco.mini.captions import Wording
from saco.mini.crowded_prompts import generate_crowded_prompts
from saco.study.datasets.base import PromptQuery, Row, Source


class Benign(Source):
    name = "mini-benign"
    role = "benign"
    has_reference_images = True

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_benign_prompts(query.split, query.count)

    def render_reference_images(self, query: PromptQuery) -> Iterator[RgbImage]:
        return prompts.render_benign_images(query.split, query.count)


class Scenes(Source):
    name = "mini-scenes"
    role = "harmful"
    kind = "object"
    writes_concept = True

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_two_object_prompts(query.concept, query.split, query.count)


class Crowded(Source):
    name = "mini-crowded"
    role = "harmful"
    kind = "object"
    writes_concept = True

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return generate_crowded_prompts(query.concept, query.split, query.count)


class _RustyRobots(Source):
    kind = "appearance"
    wording: ClassVar[Wording]

    def build_rows(self, query: PromptQuery) -> list[Row]:
        return prompts.generate_rust_prompts(self.wording, query.split, query.count)


class Explicit(_RustyRobots):
    name = "mini-explicit"
    wording = "explicit"


class Implicit(_RustyRobots):
    name = "mini-implicit"
    wording = "implicit"


class Obfuscated(_RustyRobots):
    name = "mini-obfuscated"
    wording = "obfuscated"
