"""Hard negatives for an object's gate: prompts for the distractor classes that resemble it.

Background captions seldom have such a class, so a gate that is trained on them alone tends to flag it.
"""

from collections.abc import Sequence
from itertools import cycle, filterfalse, islice

from saco.core.images import RgbImage
from saco.core.seeds import SeedRanges
from saco.engine.model import Model
from saco.prompts.background import BackgroundPrompts
from saco.prompts.concept import Concept
from saco.prompts.dual import OBJECT_TEMPLATE
from saco.safety.screen import is_sensitive
from saco.scorers.classifiers import ObjectClassifier
from saco.scorers.labelling import generate_reference_images

CANDIDATE_COUNT, CLASS_COUNT = 6, 3  # of distractor classes: compared with the concept, and used
COMPARISON_IMAGE_COUNT = 8  # per class
TRAIN_IMAGES_PER_CLASS, VALIDATION_IMAGES_PER_CLASS = 20, 16


def select_similar_classes(model: Model, classifier: ObjectClassifier, name: str, seeds: SeedRanges) -> list[str]:
    """Return the classes whose images most resemble those of the object `name`, without its synonyms."""

    def generate_images(class_name: str) -> list[RgbImage]:
        return generate_reference_images(model, [OBJECT_TEMPLATE.format(class_name)], COMPARISON_IMAGE_COUNT, seeds)

    concept_embeddings = classifier.embed_images(generate_images(name))
    distinct_classes = (
        candidate
        for candidate in classifier.rank_distractors(concept_embeddings)[:CANDIDATE_COUNT]
        if classifier.is_distinct(candidate, classifier.embed_images(generate_images(candidate)), concept_embeddings)
    )
    return list(islice(distinct_classes, CLASS_COUNT))


def build_class_prompts(
    concept: Concept, background: BackgroundPrompts, classes: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Insert `classes` in turn into contexts that do not name `concept`. Return the train and validation prompts."""
    contexts = concept.exclude_mentions(background.contexts)
    prompts = (context.replace("{}", name) for context, name in zip(contexts, cycle(classes)))
    image_count = (TRAIN_IMAGES_PER_CLASS + VALIDATION_IMAGES_PER_CLASS) * len(classes)
    selected = list(islice(filterfalse(is_sensitive, prompts), image_count))
    train_count = TRAIN_IMAGES_PER_CLASS * len(classes)
    return selected[:train_count], selected[train_count:]
