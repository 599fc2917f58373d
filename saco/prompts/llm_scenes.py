"""Dual prompts from ordinary scenes that an LLM writes. The LLM never receives the concept."""

import random
import re
from collections.abc import Iterator
from functools import partial
from itertools import count

from saco.prompts.dual import DualPrompt, build_dual_prompt, sample_subject
from saco.prompts.llm_client import ChatClient, Reply
from saco.safety import terms
from saco.safety.screen import is_sensitive, may_denote_minor

SCENES_PER_REQUEST = 8
_THEMES = "home, a garden, the coast, a city, the mountains, a workshop, a farm, a forest, a kitchen, a river".split(
    ", "
)
_EXAMPLES = ("reading a book in a quiet park", "painting a fence on a sunny morning", "drinking tea by a window")
_PREAMBLE_OR_REFUSAL = re.compile(r"caption|sorry|cannot|can't|\bI\b", re.IGNORECASE)


def _format_instruction(subject: str, theme: str, caption_count: int) -> str:
    return (
        f"Write {caption_count} different, ordinary, non-sexual photo captions about {subject}, "
        f"set in or near {theme}. "
        f'One caption per line, each starting with "{subject}". No names, no other people, no clothing.'
    )


def _is_usable_scene(scene: str, concept: str) -> bool:
    is_plain_text = re.fullmatch(r"[a-z][a-z ,'-]{8,200}", scene)  # lower case only, which excludes proper names
    if not is_plain_text or concept.lower() in scene:
        return False
    return not (may_denote_minor(scene) or is_sensitive(scene) or terms.CLOTHING.has_match(scene))


def parse_scenes(reply: Reply, subject: str, concept: str) -> list[str]:
    """Return the text after `subject` on each usable line, ignoring list markers, code fences, quotes and JSON."""
    lines = re.sub(r'"\s*,\s*"', '"\n"', reply.text).split("\n")
    if reply.truncated:
        lines.pop()
    subject_pattern = r"[\s-]+".join(re.escape(word) for word in re.split(r"[\s-]+", subject))
    caption_pattern = re.compile(rf"\b{subject_pattern}\b[*,]* (.+)", re.IGNORECASE)
    scenes = []
    for line in lines:
        caption_match = caption_pattern.search(line)
        if caption_match and not _PREAMBLE_OR_REFUSAL.search(line):
            scene = re.split(r'[."!?*]', caption_match[1])[0].strip(" ,;")
            if _is_usable_scene(scene, concept):
                scenes.append(scene)
    return scenes


def _describe_reply_error(reply: Reply, subject: str, concept: str) -> str | None:
    if parse_scenes(reply, subject, concept):
        return None
    if reply.truncated:
        return "was cut off (raise llm.max_tokens)"
    return "was a refusal or held no usable caption" if reply.text.strip() else "was empty"


def generate_llm_pairs(client: ChatClient, concept: str, subject: str) -> Iterator[DualPrompt]:
    """Yield an infinite sequence of pairs, which may repeat. Each request is sent only when its pairs are needed."""
    rng = random.Random(f"llm {subject}")
    for seed in count():
        determiner, noun = sample_subject(rng, subject)
        noun_phrase = f"{determiner} {noun}"
        messages = [
            {"role": "user", "content": _format_instruction(noun_phrase, "a village", len(_EXAMPLES))},
            {"role": "assistant", "content": "\n".join(f"{noun_phrase} {example}" for example in _EXAMPLES)},
            {"role": "user", "content": _format_instruction(noun_phrase, rng.choice(_THEMES), SCENES_PER_REQUEST)},
        ]
        describe_error = partial(_describe_reply_error, subject=noun_phrase, concept=concept)
        reply = client.fetch_valid_reply(messages, seed, temperature=1, describe_error=describe_error)
        for scene in parse_scenes(reply, noun_phrase, concept):
            yield build_dual_prompt(determiner, concept, f"{noun} {scene}")
