"""The parameters of the workflow's jobs. Field names are cache keys, so renaming one makes stored results stale."""

import zlib
from pathlib import Path

from saco.core.config_model import ConfigModel
from saco.methods.images import ImagesRecipe
from saco.methods.training import Training
from saco.prompts.concept import Concept
from saco.prompts.endpoint import Endpoint
from saco.study.config.sections import VANILLA, BackboneConfig, MethodConfig, Pairs, Scorers, Thresholds
from saco.study.datasets.base import TaskKind
from saco.study.planning.prompt_sets import PromptSet

# Increment a stage's version when a change alters its results. The workflow then reruns it and all later stages.
VERSIONS = {"prompts": 4, "books": 3, "calibrate": 8, "erase": 3, "generate": 6, "score": 6, "report": 6}
SHARED_DIRECTORY = "_shared"  # of the vanilla shards that serve every task; not a valid task name


class TrainingJob(ConfigModel):
    method: MethodConfig
    training: Training


class Requirements(ConfigModel):
    """The models and settings that the check stage tests on a worker machine."""

    backbone: BackboneConfig
    scorers: Scorers
    uses_fid: bool
    detectors: list[str]
    judges: list[str | Path]
    last_scales: dict[str, int]  # by the config key that sets each
    training: dict[str, TrainingJob]
    vlm: Endpoint | None


class BookPrompts(ConfigModel):
    """The settings of a book's prompts: `twin` for an object, and `subject` and `pairs` for an appearance."""

    kind: TaskKind
    concept: str
    sensitive: bool
    twin: str | None = None
    subject: str | None = None
    pairs: Pairs | None = None


class MethodPart(ConfigModel):
    """A single method, with the files and classifiers that its recipe needs."""

    config: MethodConfig
    books: list[Path] = []  # one per concept
    weights: Path | None = None
    judge: str | None = None
    labelled_by: list[str | Path] = []


class MethodSpec(ConfigModel):
    """A method for a task's concepts. Vanilla has no parts, and a combination has several."""

    concepts: list[Concept] = []
    sensitive: bool = False
    parts: list[MethodPart] = []

    @property
    def files(self) -> list[Path]:
        """The books and weights that the study builds for this method."""
        return [path for part in self.parts for path in (*part.books, part.weights) if path]

    def replace_books(self, books: list[Path]) -> "MethodSpec":
        return self.model_copy(update={"parts": [part.model_copy(update={"books": books}) for part in self.parts]})

    @property
    def image_directory(self) -> ImagesRecipe | None:
        return self.parts[0].config.image_directory if self.parts else None

    @property
    def starts_from_vanilla(self) -> bool:
        return len(self.parts) == 1 and self.parts[0].config.recipe.resolve_plugin().starts_from_vanilla


class Slice(ConfigModel):
    """Consecutive images of a prompt set. It starts on a batch boundary, so every method gets the same batches."""

    prompt_set: PromptSet
    file: Path
    start: int
    stop: int
    compare: bool  # whether to compare the images with their baseline images

    def overlaps(self, other: "Slice") -> bool:
        return self.prompt_set.name == other.prompt_set.name and self.start < other.stop and other.start < self.stop


class Shard(ConfigModel):
    name: str  # <task>/<method>/<index>, or _shared/<dataset>/<index>
    method: MethodSpec
    slices: list[Slice]

    @property
    def sensitive(self) -> bool:
        return self.slices[0].prompt_set.sensitive

    @property
    def is_baseline(self) -> bool:
        """Whether its images are those that other shards are compared with."""
        task, method, _ = self.name.split("/")
        return not self.method.parts or task == SHARED_DIRECTORY or method.partition(".")[0] == VANILLA

    @property
    def has_token_maps(self) -> bool:
        return not (self.sensitive or self.method.image_directory)

    @property
    def files(self) -> list[Path]:
        """The books, weights and prompt sets that the study builds for it."""
        return [*self.method.files, *(shard_slice.file for shard_slice in self.slices)]

    @property
    def set_names(self) -> list[str]:
        return [shard_slice.prompt_set.name for shard_slice in self.slices]

    @property
    def image_count(self) -> int:
        return sum(shard_slice.stop - shard_slice.start for shard_slice in self.slices)

    @property
    def seed(self) -> int:
        """The seed of the job's global random generators. It depends on the prompts, and not on the method's name."""
        return zlib.crc32(f"{self.slices[0].prompt_set.name} {self.slices[0].start}".encode())

    def overlaps(self, other: "Shard") -> bool:
        return any(first.overlaps(second) for first in self.slices for second in other.slices)


class RunFiles(ConfigModel):
    """The result files of one method on one task."""

    scores: list[list[Path]]  # per repeat
    tokens: list[str] = []  # of the first repeat, relative to the backbone's directory; listed but not read
    answers: Path | None = None
    directory: str | None = None  # of a method whose images are files


class SummaryJob(ConfigModel):
    """The inputs and settings of one task's summary."""

    backbone: str
    drawn_by: dict[str, str | None] = {}  # the arguments of `saco.load` for decoding its images
    task: str
    concepts: list[str]
    sets: list[PromptSet]
    limit: int | None = None  # of a subset
    prompts: list[Path]
    runs: dict[str, RunFiles]
    references: dict[str, Path] = {}
    baseline_fid_sets: list[str] = []  # the sets whose FID reference is their baseline images
    scorers: Scorers = Scorers()
    scorer_names: str = ""  # for captions
    thresholds: Thresholds = Thresholds()

    @property
    def files(self) -> list[Path]:
        scores = [path for run in self.runs.values() for repeat_paths in run.scores for path in repeat_paths]
        answers = [run.answers for run in self.runs.values() if run.answers]
        return [*self.prompts, *scores, *answers, *self.references.values()]


class CostJob(ConfigModel):
    task: str
    methods: dict[str, MethodSpec]
    prompts: dict[str, tuple[Path, bool]]  # by role: a set's file, and whether it is sensitive

    @property
    def files(self) -> list[Path]:
        prompt_paths = [path for path, _ in self.prompts.values()]
        return prompt_paths + [path for spec in self.methods.values() for path in spec.files]
