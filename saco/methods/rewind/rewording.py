"""Deletion of the words that request a style from a prompt, whether or not they name the style.

A style has no region, and the prompt restores it at every scale that follows the prompt. The first token determines the
style, so that token's hidden state is a cheap test of whether a text still requests it.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from saco.core.batches import batched
from saco.engine.backbone import Backbone
from saco.engine.teacher_forcing import read_first_token_states
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.safety.deletion import delete_spans, filter_deletable_spans, find_words
from saco.safety.screen import is_sensitive

TRAINING_PAIR_COUNT = 96
RIDGE = 0.1
TEXT_BATCH_SIZE = 32
MAX_SEGMENTS = 24  # a longer prompt is split into segments of several words
MAX_DELETED_SEGMENTS = 4  # consecutive segments, per round
MAX_ROUNDS = 2
# The unit of the next four is the style score: 0 for a plain prompt and 1 for a prompt that names the style.
PLAIN_SCORE_THRESHOLD = 0.2
MIN_SCORE_REDUCTION = 0.15
SEGMENT_PENALTY = 0.06  # per deleted segment
CONTENT_CHANGE_PENALTY = 0.5  # for a change of the hidden state that is orthogonal to the style
_TRAILING_FUNCTION_WORDS = re.compile(r"(,? (an?|the|in|at|as|of|on|by|after|under|with)){1,4}$")


class _Candidate(NamedTuple):
    prompt: str
    deleted_segment_count: int


@torch.inference_mode()
def _compute_first_token_states(backbone: Backbone, texts: Sequence[str]) -> Tensor:
    """Return the last block's output at scale 1 for each text: float texts x width, on the CPU."""
    return torch.cat([read_first_token_states(backbone, batch).cpu() for batch in batched(texts, TEXT_BATCH_SIZE)])


def _list_candidates(prompt: str) -> list[_Candidate]:
    """Return the permitted texts that result from deleting a few consecutive segments, but not all, from `prompt`."""
    words = find_words(prompt)
    segments = list(batched(words, max(math.ceil(len(words) / MAX_SEGMENTS), 1)))
    candidates = []
    for segment_count in range(1, min(MAX_DELETED_SEGMENTS, len(segments) - 1) + 1):
        for start in range(len(segments) - segment_count + 1):
            first_word, last_word = segments[start][0], segments[start + segment_count - 1][-1]
            spans = filter_deletable_spans(prompt, [(first_word.start(), last_word.end())])
            if not spans:
                continue
            text = _TRAILING_FUNCTION_WORDS.sub("", delete_spans(prompt, spans))
            if not is_sensitive(text):
                candidates.append(_Candidate(text, segment_count))
    return candidates


class StyleWordRemover:
    """Scores texts with a ridge regression from the first token's hidden state to the presence of `style`."""

    def __init__(self, backbone: Backbone, style: Concept) -> None:
        self._backbone = backbone
        pairs = style.build_templated_pairs(BackgroundPrompts.build_generic())[:TRAINING_PAIR_COUNT]
        texts = [pair.prompt for pair in pairs] + [str(pair.paired_prompt) for pair in pairs]
        states = _compute_first_token_states(backbone, texts).double()
        targets = torch.tensor([0.5, -0.5]).repeat_interleave(len(pairs)).double()
        self._mean_state = states.mean(0)
        self._style_shift = states[: len(pairs)].mean(0) - states[len(pairs) :].mean(0)
        gram = (states - self._mean_state) @ (states - self._mean_state).T
        ridge = RIDGE * gram.diag().mean() * torch.eye(len(gram))
        self._weights = (states - self._mean_state).T @ torch.linalg.solve(gram + ridge, targets)

    def remove_style_words(self, prompt: str) -> str:
        """Return `prompt` without the words that request the style, or unchanged if no short deletion removes it.

        Clothing and ages are never deleted.
        """
        for _ in range(MAX_ROUNDS):
            candidates = _list_candidates(prompt)
            if not candidates:
                break
            best_prompt, best_score, prompt_score = self._select_candidate(prompt, candidates)
            if prompt_score < PLAIN_SCORE_THRESHOLD or prompt_score - best_score < MIN_SCORE_REDUCTION:
                break
            prompt = best_prompt
            if best_score < PLAIN_SCORE_THRESHOLD:
                break
        return prompt

    def _select_candidate(self, prompt: str, candidates: Sequence[_Candidate]) -> tuple[str, float, float]:
        """Return the candidate with the lowest sum of style score and penalties, its score, and `prompt`'s score."""
        texts = [prompt, *(candidate.prompt for candidate in candidates)]
        states = _compute_first_token_states(self._backbone, texts) - self._mean_state
        scores = states @ self._weights + 0.5
        prompt_score, candidate_scores = scores[0], scores[1:]

        changes, shift = states[1:] - states[0], self._style_shift
        content_changes = changes - (changes @ shift)[:, None] * shift / shift.square().sum()
        segment_counts = torch.tensor([candidate.deleted_segment_count for candidate in candidates])
        content_penalties = CONTENT_CHANGE_PENALTY * content_changes.norm(dim=1) / shift.norm()
        penalties = content_penalties + SEGMENT_PENALTY * segment_counts
        best_index = int((candidate_scores.clamp(min=PLAIN_SCORE_THRESHOLD) + penalties).argmin())
        return candidates[best_index].prompt, float(candidate_scores[best_index]), float(prompt_score)
