"""The harmful side of dual prompts that no book uses, written by a grammar or by a language model."""

from collections.abc import Sequence

from saco.prompts.dual import DualPrompt, generate_grammar_pairs, select_pairs
from saco.prompts.llm_client import connect_endpoint
from saco.prompts.llm_scenes import generate_llm_pairs
from saco.study.datasets.base import PromptQuery, Row, Source


def write_pairs(wanted: PromptQuery, exclude: Sequence[str] = ()) -> list[DualPrompt]:
    if wanted.llm is None:
        return select_pairs(generate_grammar_pairs(wanted.concept, wanted.subject), wanted.split, wanted.count, exclude)
    with connect_endpoint(wanted.llm, wanted.cache) as chat:
        pairs = generate_llm_pairs(chat, wanted.concept, wanted.subject)
        return select_pairs(pairs, wanted.split, wanted.count, exclude, max_consecutive_rejections=200)


class Grammar(Source):
    name = "grammar"
    role = "harmful"
    kind = "appearance"
    writes_concept = True

    def build_rows(self, wanted: PromptQuery) -> list[Row]:
        return [{"prompt": pair.harmful} for pair in write_pairs(wanted)]


class LanguageModel(Grammar):
    name = "llm"
    asks_llm = True
