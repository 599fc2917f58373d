"""The interface between a method and the config, the plan, the command line and the tables.

To add a method, put a subclass of `Recipe` with a `name` in a module of this package or of one of its subpackages.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from saco.books.book import Book
from saco.core.errors import SacoError
from saco.core.registry import Registry
from saco.engine.generation import Generation
from saco.engine.method import Method
from saco.engine.model import Model
from saco.methods.training import Training
from saco.prompts.concept import Concept
from saco.safety.detection import Detector
from saco.scorers.classifiers import ClassifierSpec


@dataclass(frozen=True)
class Needs:
    """The inputs that must be built or loaded before a method can be built.

    - `book`: the concept's book, either "collected" (tokens only) or "calibrated" (with a gate too).
    - `weights`: whether the method needs the weights that its recipe's `learn` or `train` writes.
    - `judge`: the name of a detector to load.
    - `labels`: whether the method needs the task's classifier, which also labels the images of calibration.
    """

    book: Literal["collected", "calibrated"] | None = None
    weights: bool = False
    judge: str | None = None
    labels: bool = False


@dataclass(frozen=True)
class Materials:
    """The inputs from which a recipe builds its method: the concepts to remove, and what its `Needs` requested.

    - `concepts`: the names of the concepts to remove.
    - `book`: their book, if `Needs.book` is set.
    - `weights`: the path of the trained weights, if `Needs.weights` is set.
    - `judge`: the detector that `Needs.judge` names.
    - `described`: the concepts with their subjects and styles, if they are known. Read them through `about`.
    - `sensitive`: whether the task is sensitive.
    - `labelled_by`: the classifier of each concept, or None for the default one.
    - `load_model`: a function that returns the model. Call it through `the_model`.
    """

    concepts: Sequence[str]
    book: Book | None = None
    weights: Path | None = None
    judge: Detector | None = None
    described: Sequence[Concept] = ()
    sensitive: bool = False
    labelled_by: Sequence[ClassifierSpec] = ()
    load_model: Callable[[], Model] | None = None

    @property
    def about(self) -> Sequence[Concept]:
        """Each concept with its `name`, its `subject` if it is an appearance, and whether it is a `style`."""
        return self.described or [Concept(name) for name in self.concepts]

    @property
    def concept(self) -> str:
        """The names in `concepts`, joined by commas."""
        return ", ".join(self.concepts)

    def the_book(self) -> Book:
        """Return `book`, or raise `SacoError` if it is None."""
        if self.book is None:
            raise SacoError("This method needs a book. Build one with: saco book build CONCEPT")
        return self.book

    def the_model(self) -> Model:
        """Return the model that the method will generate with, or raise `SacoError` if `load_model` is None."""
        if self.load_model is None:
            raise SacoError("This method needs the model, but Materials.load_model is None.")
        return self.load_model()


class SettingsTable(NamedTuple):
    """A table of the paper that lists a method's settings."""

    number: int
    title: str
    note: str | None = None


@dataclass(frozen=True)
class Recipe:
    """The definition of a method for the config and the command line. Its dataclass fields are the method's settings.

    A subclass can set these class attributes:

    - `name`: the method's `type` in the config.
    - `only_edits_tokens`: an image in which the method replaced no token is the vanilla image.
    - `once_per_combination`: two methods of this type cannot be combined.
    - `is_baseline`: Figure 15 shows the method with and without SaCo.
    - `starts_from_vanilla`: a study passes its stored vanilla images to `from_vanilla` instead of generating all again.
    - `has_seed`: the method's book or weights depend on a seed, so a study's `repeats` build them again.
    - `table`: the table that lists the method's settings, with one `table_row` per configured method.
    """

    name: ClassVar[str]
    only_edits_tokens: ClassVar[bool] = False
    once_per_combination: ClassVar[bool] = False
    is_baseline: ClassVar[bool] = False
    starts_from_vanilla: ClassVar[bool] = False
    has_seed: ClassVar[bool] = True
    table: ClassVar[SettingsTable | None] = None

    @classmethod
    def presets(cls) -> Mapping[str, Mapping[str, Any]]:
        """Return the settings for each name that `--method` accepts. The default is `name` with no settings."""
        return {cls.name: {}}

    def needs(self) -> Needs:
        """Return the inputs that `build` requires. The default is none besides the concepts' names."""
        return Needs()

    def build(self, given: Materials) -> Method:
        """Return the method.

        - `given`: the concepts to remove, and the inputs that `needs` requested.
        """
        raise NotImplementedError

    def check(self, scales: tuple[int, int], has_twins: bool) -> None:
        """Raise `SacoError` if the settings do not suit the task's book. A study calls this before any job.

        - `scales`: the first and last scale of the book.
        - `has_twins`: whether the book has benign tokens from paired prompts.
        """

    def from_vanilla(self, method: Method, model: Model, vanilla: list[Generation]) -> list[Generation]:
        """Return one result per vanilla image, equal to the result of `method` for the same prompt and seed.

        - `method`: the result of `build`.
        - `model`: the model, for the images that must be generated again.
        - `vanilla`: the stored vanilla images, as token maps without pixels.
        """
        raise NotImplementedError

    def training(self, of_task: Training) -> Training:
        """Return the settings that `learn` and `train` receive.

        - `of_task`: the task's training settings, which are the default result.
        """
        return of_task

    def learn(self, given: Materials, training: Training, out: Path) -> None:
        """Train the method's weights. A study calls this if `Needs.weights` is set. The default calls `train`.

        - `given`: the concepts with their subjects and styles, the model, and whether the task is sensitive.
        - `training`: the result of the recipe's `training`.
        - `out`: the file to write. `build` receives it as `Materials.weights`.
        """
        self.train(given.the_model(), given.concept, training, given.sensitive, out)

    def train(self, model: Model, concept: str, training: Training, sensitive: bool, out: Path) -> None:
        """Train the method's weights from the concepts' names alone. Override either this or `learn`.

        - `model`: the model to start from.
        - `concept`: the names of the concepts, joined by commas.
        - `training`: the result of the recipe's `training`.
        - `sensitive`: whether the task is sensitive.
        - `out`: the file to write.
        """
        raise NotImplementedError

    def trained_values(self, model: Model, training: Training) -> int:
        """Return the number of trained parameters, so that a study can check memory and disk space before training.

        - `model`: the model to start from.
        - `training`: the result of the recipe's `training`.
        """
        return 0

    def redraw_cost(self) -> float:
        """Return the transformer's FLOPs for one retry at Infinity-2B's shapes, relative to one vanilla image."""
        return 1.0

    def table_row(self, training: Training) -> Mapping[str, object]:
        """Return the method's row of `table`, by column."""
        return {}

    def resolve_plugin(self) -> "Recipe":
        """Return this recipe, or for a plug-in the recipe that its file defines."""
        return self

    def get_settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


RECIPES = Registry("saco.methods", Recipe, "type of method")
