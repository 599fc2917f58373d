"""Attribution of a flagged region to the words of the prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from saco.books.entry import ConceptEntry
from saco.books.masks import Mask, resize_mask
from saco.core.names import find_phrase
from saco.safety.deletion import Span, find_words

MIN_RELATIVE_WEIGHT = 0.1  # of the highest weight of any word


def attribute_words(
    prompt: str, token_spans: Sequence[Span], attention: NDArray[np.floating], region: Mask, entry: ConceptEntry
) -> list[str]:
    """Return the concept's names in `prompt`, or without any the words that `region` attends to most.

    A word's weight falls with its count in the benign prompts of calibration. `attention` is h x w x text tokens, and
    `token_spans` has the character span of each text token.
    """
    name_spans = [span for name in entry.concept_spec.names for span in find_phrase(prompt, name)]
    if name_spans:
        return [prompt[start:end] for start, end in sorted(name_spans)]

    token_weights = attention[resize_mask(region, attention.shape[:2])].mean(0)
    benign_counts = entry.gate.word_counts if entry.gate else {}
    word_weights = {}
    for match in find_words(prompt):
        word = match[0]
        word_start, word_end = match.span()
        tokens = [index for index, (start, end) in enumerate(token_spans) if start < word_end and word_start < end]
        if tokens:
            word_weights[word] = float(token_weights[tokens].sum()) / (1 + benign_counts.get(word.casefold(), 0)) ** 2
    min_weight = MIN_RELATIVE_WEIGHT * max(word_weights.values(), default=0)
    return [word for word, weight in word_weights.items() if weight >= min_weight]
