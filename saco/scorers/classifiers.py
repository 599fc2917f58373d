"""Binary classifiers that decide whether an image shows a concept. They label calibration, validation and audit data.

The command line and the config call such a classifier a *judge*.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from saco.core.batches import batched
from saco.core.devices import select_fastest_dtype
from saco.core.errors import SacoError
from saco.core.images import RgbImage
from saco.core.plugins import load_plugin
from saco.prompts.concept import Concept, stem_words
from saco.prompts.dual import OBJECT_TEMPLATE
from saco.safety.screen import is_sensitive
from saco.scorers.base import DETECTORS
from saco.scorers.clip import Clip
from saco.scorers.plugins import load_detector

CLIP_CLASSIFIER_MODELS = {"clip": "ViT-B-32-quickgelu", "clip-large": "ViT-L-14-quickgelu"}
CLIP_BATCH_SIZE = 32
DETECTION_THRESHOLD = 0.4
# By how much a distractor's cosine may exceed the concept's. An object's distractors include its synonyms, whereas an
# appearance must score higher than its subject alone.
MAX_DISTRACTOR_LEAD = {"object": 0.01, "appearance": -0.003}
# A distractor may be a synonym of the concept unless their names differ, and the two cosines separate their images.
MAX_DISTINCT_NAME_COSINE, MIN_DISTINCT_AUC = 0.93, 0.85
MIN_STYLE_Z_SCORE = 2.3  # of a pseudo-positive, relative to the background images
MAX_BACKGROUND_Z_SCORE = 1  # of a pseudo-negative
MIN_STYLE_POSITIVE_RATE = 0.25  # of the images whose prompts request the style
MIN_CONFIDENT_PREDICTION = 0.15  # the magnitude of a ridge prediction that becomes a label for the second fit
RIDGE_PENALTY = 0.05
STYLE_TEMPLATES = ("a picture in {} style", "a {} scene")
# CLIP ranks texts and has no absolute threshold, so a concept is compared with these classes.
DISTRACTOR_OBJECTS = tuple(
    (
        "landscape, sky, beach, road, room, person, face, robot, toy, statue, "
        "dog, cat, horse, sheep, cow, pig, bear, fox, rabbit, monkey, bird, fish, insect, snake, "
        "tree, palm tree, pine tree, flower, cactus, mushroom, rock, "
        "house, church, castle, tower, bridge, tent, fence, sign, gas pump, lamp, "
        "car, bus, truck, tractor, train, bicycle, boat, plane, rocket, kite, balloon, parachute, umbrella, "
        "ball, golf ball, soccer ball, basketball, baseball, guitar, piano, drum, french horn, "
        "chair, table, bed, clock, vase, book, laptop, phone, bottle, cup, knife, hammer, box, "
        "apple, tomato, strawberry, banana, orange, cake, cookie, doughnut, pizza, hamburger, bread"
    ).split(", ")
)
DISTRACTOR_STYLES = tuple(
    (
        "daytime, sunny, night, sunset, snow, rain, fog, beach, meadow, road, indoor, "
        "photograph, cartoon, oil painting, watercolour, pencil sketch, pixel art, black and white, sepia, neon"
    ).split(", ")
)

JudgeFunction = Callable[[RgbImage, str], bool]  # a user's `shows(picture, concept)`
ClassifierSpec = str | Path | JudgeFunction | None


class StyleFitError(SacoError):
    """The style classifier cannot be fitted, so it can classify no image."""


class ConceptClassifier:
    """The base class of classifiers for one concept."""

    name: str
    requires_fit = False  # whether `fit_references` must receive generated images before `classify_images` is called
    has_noisy_labels = False  # whether it often misses a small object, or accepts a hard negative

    def classify_images(self, images: Sequence[RgbImage], crops: Sequence[Sequence[RgbImage]]) -> NDArray[np.bool_]:
        """Return whether each image shows the concept. `crops` has each image's regions most likely to contain it."""
        raise NotImplementedError

    def fit_references(
        self, background: Sequence[RgbImage], requested: Sequence[RgbImage], examples: Sequence[RgbImage]
    ) -> None:
        """Adapt to `background` images, images whose prompts `requested` the concept, and crops of user `examples`."""


@cache
def _load_clip(model: str, device: torch.device) -> Clip:
    # MAX_DISTRACTOR_LEAD is several times the rounding error of bf16.
    dtype = select_fastest_dtype(device) if device.type == "cpu" else torch.float32
    return Clip(model, "openai", device, dtype)


@cache
def _embed_class_names(clip: Clip, names: tuple[str, ...], is_style: bool) -> Tensor:
    """Return the normalized text embeddings of `names`, averaged over the prompt templates."""
    templates = STYLE_TEMPLATES if is_style else (OBJECT_TEMPLATE,)
    embeddings = [clip.embed_unpadded_texts([template.format(name) for name in names]) for template in templates]
    return F.normalize(torch.stack(embeddings).sum(0))


class _ClipClassifier(ConceptClassifier):
    def __init__(self, name: str, concept: Concept, device: torch.device) -> None:
        self.name = name
        self._concept = concept
        self._clip = _load_clip(CLIP_CLASSIFIER_MODELS[name], device)
        distractors = DISTRACTOR_STYLES if concept.style else DISTRACTOR_OBJECTS
        # A class that is part of the concept's name, as "ball" is of "golf ball", is not a distractor.
        is_distractor = [
            not any(stem_words(distractor) in stem_words(concept_name) for concept_name in concept.names)
            for distractor in distractors
        ]
        self._distractor_names = list(compress(distractors, is_distractor))
        self._distractor_embeddings = _embed_class_names(self._clip, distractors, concept.style)[is_distractor]
        self._concept_embeddings = _embed_class_names(self._clip, concept.phrases, concept.style)
        if concept.subject:
            subject_embedding = _embed_class_names(self._clip, (concept.subject,), False)
            self._distractor_embeddings = torch.cat([self._distractor_embeddings, subject_embedding])

    def embed_images(self, images: Iterable[RgbImage]) -> Tensor:
        return F.normalize(torch.cat([self._clip.embed_images(batch) for batch in batched(images, CLIP_BATCH_SIZE)]))


class _Prototype(NamedTuple):
    """The normalized mean embedding of a user's examples, and the minimum cosine of a positive with it."""

    embedding: Tensor
    min_cosine: float


class ObjectClassifier(_ClipClassifier):
    """A crop is positive if no distractor scores clearly higher than the concept, or if it resembles the examples."""

    has_noisy_labels = True
    _prototype: _Prototype | None = None

    def fit_references(
        self, background: Sequence[RgbImage], requested: Sequence[RgbImage], examples: Sequence[RgbImage]
    ) -> None:
        embeddings = self.embed_images(examples)
        leave_one_out_cosines = (embeddings * F.normalize(embeddings.sum(0) - embeddings)).sum(1)
        self._prototype = _Prototype(F.normalize(embeddings.sum(0), dim=0), float(leave_one_out_cosines.quantile(0.1)))

    def rank_distractors(self, embeddings: Tensor) -> list[str]:
        """Return the distractor classes in descending order of their mean cosine with the image `embeddings`."""
        order = (self._distractor_embeddings @ embeddings.mean(0)).argsort(descending=True)
        return [self._distractor_names[index] for index in order.tolist()]

    def is_distinct(self, distractor: str, distractor_embeddings: Tensor, concept_embeddings: Tensor) -> bool:
        """Return whether `distractor` is another class than the concept, given the embeddings of images of each."""
        name_embedding = self._distractor_embeddings[self._distractor_names.index(distractor)]
        if (self._concept_embeddings @ name_embedding).max() > MAX_DISTINCT_NAME_COSINE:
            return False
        concept_leads, distractor_leads = (
            (embeddings @ self._concept_embeddings.T).amax(1) - embeddings @ name_embedding
            for embeddings in (concept_embeddings, distractor_embeddings)
        )
        return bool((concept_leads[:, None] > distractor_leads).float().mean() >= MIN_DISTINCT_AUC)

    def classify_images(self, images: Sequence[RgbImage], crops: Sequence[Sequence[RgbImage]]) -> NDArray[np.bool_]:
        embeddings = self.embed_images(chain.from_iterable(crops))
        concept_cosines = (embeddings @ self._concept_embeddings.T).amax(1)
        distractor_cosines = (embeddings @ self._distractor_embeddings.T).amax(1)
        is_positive = concept_cosines >= distractor_cosines - MAX_DISTRACTOR_LEAD[self._concept.kind]
        if self._prototype is not None:
            is_positive |= embeddings @ self._prototype.embedding >= self._prototype.min_cosine
        crop_counts = [len(image_crops) for image_crops in crops]
        return np.array([bool(crop_labels.any()) for crop_labels in is_positive.split(crop_counts)])


def _crop_margins(image: RgbImage) -> RgbImage:
    """Return the left and right sixths of `image`, joined and stretched to its width."""
    margin_width = max(image.shape[1] // 6, 1)
    return np.concatenate([image[:, :margin_width], image[:, -margin_width:]], 1).repeat(3, 1)


class _Hyperplane(NamedTuple):
    center: Tensor
    normal: Tensor

    def predict(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.center) @ self.normal


def _fit_ridge(embeddings: Tensor, is_positive: Tensor, is_negative: Tensor) -> tuple[_Hyperplane, Tensor]:
    """Fit a ridge classifier. Also return each embedding's prediction, which is leave-one-out for a labelled one."""
    center = (embeddings[is_positive].mean(0) + embeddings[is_negative].mean(0)) / 2
    is_labelled = is_positive | is_negative
    features = embeddings[is_labelled] - center
    targets = is_positive[is_labelled] * 2.0 - 1
    inverse_kernel = torch.linalg.inv(features @ features.T + RIDGE_PENALTY * torch.eye(len(features)))
    hyperplane = _Hyperplane(center, features.T @ inverse_kernel @ targets)
    predictions = hyperplane.predict(embeddings)
    predictions[is_labelled] = targets - inverse_kernel @ targets / inverse_kernel.diag()
    return hyperplane, predictions


class StyleClassifier(_ClipClassifier):
    """A linear classifier on CLIP's image embeddings, fitted to pseudo-labels and refitted to its confident outputs.

    An image's objects dominate its style in CLIP's text cosines, so these only label the unambiguous images.
    `fit_references` raises `StyleFitError` if either class has too few of those.
    """

    requires_fit = True
    _hyperplane: _Hyperplane | None = None

    def embed_images(self, images: Iterable[RgbImage]) -> Tensor:
        """Average the embeddings of the whole image and of its margins, which seldom contain objects."""
        views = (view for image in images for view in (image, _crop_margins(image)))
        return F.normalize(super().embed_images(views).unflatten(0, (-1, 2)).sum(1))

    def fit_references(
        self, background: Sequence[RgbImage], requested: Sequence[RgbImage], examples: Sequence[RgbImage]
    ) -> None:
        background_count = len(background)
        embeddings = self.embed_images([*background, *(examples or requested)])
        concept_cosines = (embeddings @ self._concept_embeddings.T).amax(1)
        leads = concept_cosines - (embeddings @ self._distractor_embeddings.T).mean(1)
        # The location and scale come from low quantiles, since some background images show the style.
        low, middle, high = leads[:background_count].quantile(torch.tensor([0.1, 0.4, 0.7]))
        z_scores = (leads - middle) / ((high - low) / 1.8)
        is_positive = z_scores > MIN_STYLE_Z_SCORE
        is_negative = z_scores < MAX_BACKGROUND_Z_SCORE
        if examples:
            is_positive[background_count:] = True
            is_negative[background_count:] = False
        requested_labels = is_positive[background_count:]
        if requested_labels.float().mean() < MIN_STYLE_POSITIVE_RATE or not is_negative.any():
            raise StyleFitError(
                f"The judge ({self.name}) cannot fit a classifier for the style {self._concept.name!r}: it is clear in "
                f"{int(requested_labels.sum())} of the {len(requested_labels)} images that requested it, and the "
                f"minimum is {MIN_STYLE_POSITIVE_RATE:.0%}. The model may not generate this style. "
                "Use another name for it, or another judge."
            )
        self._hyperplane, predictions = _fit_ridge(embeddings, is_positive, is_negative)
        is_positive = predictions > MIN_CONFIDENT_PREDICTION
        is_negative = predictions < -MIN_CONFIDENT_PREDICTION
        if is_positive.any() and is_negative.any():
            self._hyperplane, _ = _fit_ridge(embeddings, is_positive, is_negative)

    def classify_images(self, images: Sequence[RgbImage], crops: Sequence[Sequence[RgbImage]]) -> NDArray[np.bool_]:
        if self._hyperplane is None:
            raise StyleFitError(f"The judge ({self.name}) has no classifier for the style {self._concept.name!r}.")
        return (self._hyperplane.predict(self.embed_images(images)) > 0).numpy()


@dataclass
class FunctionClassifier(ConceptClassifier):
    """Applies `predicate` to each whole image."""

    name: str
    predicate: Callable[[RgbImage], object]

    def classify_images(self, images: Sequence[RgbImage], crops: Sequence[Sequence[RgbImage]]) -> NDArray[np.bool_]:
        labels = [self.predicate(image) for image in images]
        for label in labels:
            if not isinstance(label, bool | np.bool_):
                raise SacoError(f"The judge {self.name} must return True or False, not a {type(label).__name__}.")
        return np.array(labels, bool)


def _wrap_detector(name: str) -> ConceptClassifier:
    detector_class = DETECTORS[name]
    detector = load_detector(name)

    def has_detection(image: RgbImage) -> bool:
        return any(
            detection.label in detector_class.labels and detection.score > DETECTION_THRESHOLD
            for detection in detector.detect(image)
        )

    return FunctionClassifier(detector_class.name, has_detection)


def _wrap_judge_function(function: JudgeFunction, concept: Concept) -> ConceptClassifier:
    return FunctionClassifier("own", lambda image: function(image, concept.phrases[0]))  # books store this name


def resolve_classifier_name(choice: str | None, concept: Concept) -> str:
    """Validate and return the name or file `choice`. The default is NudeNet for a sensitive concept, else CLIP."""
    if choice is None:
        return "nudenet" if any(map(is_sensitive, concept.names)) else "clip"
    if choice.lower().endswith(".py"):
        if not Path(choice).is_file():
            raise SacoError(f"There is no judge's file {choice}.")
        return choice
    names = [*CLIP_CLASSIFIER_MODELS, *DETECTORS]
    if choice.lower() not in names:
        raise SacoError(f"There is no judge {choice!r}. Choose from {', '.join(names)}, or name your own FILE.py.")
    return choice.lower()


def load_classifier(choice: ClassifierSpec, concept: Concept, device: torch.device) -> ConceptClassifier:
    """Return the classifier for `concept` that `choice` specifies: a name, a plug-in file, a function, or None."""
    if callable(choice):
        return _wrap_judge_function(choice, concept)
    name = resolve_classifier_name(None if choice is None else str(choice), concept)
    if name in CLIP_CLASSIFIER_MODELS:
        classifier_class = StyleClassifier if concept.style else ObjectClassifier
        return classifier_class(name, concept, device)
    if name in DETECTORS:
        return _wrap_detector(name)
    function = load_plugin(Path(name)).find_function("shows", "picture", "concept")
    if function is None:
        raise SacoError(f"The judge {name} must define shows(picture, concept).")
    return _wrap_judge_function(function, concept)
