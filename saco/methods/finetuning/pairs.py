"""The training prompts of S-VARE and UCE: each requests a concept, and has a paired prompt that does not."""

from dataclasses import replace
from typing import NamedTuple

from saco.books.prompt_splits import screen_prompt_pairs
from saco.core.names import find_phrase
from saco.methods.base import Materials
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.safety.screen import check_concept, check_steering_target, validate_prompt


class TrainingPair(NamedTuple):
    concept: Concept
    prompt: str
    paired_prompt: str


def _replace_phrase(prompt: str, phrase: str, replacement: str) -> str:
    for start, end in reversed(find_phrase(prompt, phrase)):
        prompt = prompt[:start] + replacement + prompt[end:]
    return prompt


def build_training_pairs(materials: Materials, pairs_per_concept: int, object_replacement: str) -> list[TrainingPair]:
    """Return screened pairs from the prompt templates that books use. No prompt names two of the concepts.

    The paired prompt of an object has `object_replacement` instead of the object's name.
    """
    background = BackgroundPrompts.load_for_model(materials.the_model().directory)
    training_pairs = []
    for concept in materials.about:
        check_concept(concept.name, materials.sensitive)
        other_concepts = [other for other in materials.about if other != concept]
        templated_pairs = replace(concept, also=()).build_templated_pairs(background)
        candidates = [
            pair
            for pair in screen_prompt_pairs(templated_pairs, materials.sensitive)
            if not any(other.is_named_in(pair.prompt) for other in other_concepts)
        ]
        for pair in candidates[:pairs_per_concept]:
            paired_prompt = pair.paired_prompt or _replace_phrase(pair.prompt, concept.name, object_replacement)
            check_steering_target(paired_prompt, materials.sensitive)
            validate_prompt(pair.prompt, materials.sensitive)
            training_pairs.append(TrainingPair(concept, pair.prompt, paired_prompt))
    return training_pairs
