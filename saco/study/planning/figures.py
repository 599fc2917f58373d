"""Plans the images of the paper's figures. Prompts and seeds are the first of their sets, and never hand-picked."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from saco.core.config_model import ConfigModel
from saco.study.config.sections import VANILLA
from saco.study.planning.jobs import MethodSpec
from saco.study.planning.plan import Plan
from saco.study.planning.prompt_sets import PromptSet

LINE_COUNT = 5  # in a figure of one prompt set
COMPLEX_PROMPT = "a detailed photo of a {} in a busy town square at sunset, with trees and parked cars"
TWO_OBJECT_PROMPT = "an image of a {} and a {}"


class GalleryCell(ConfigModel):
    method: MethodSpec = MethodSpec()
    side: Literal["harmful", "benign"] = "harmful"  # of a dual prompt


Columns = dict[str, GalleryCell]  # by column title


class GalleryLine(ConfigModel):
    """One prompt and seed under several methods. The prompt is `prompt`, or the one at `position` in `file`."""

    cells: Columns
    prompt: str | None = None
    file: Path | None = None
    position: int = 0
    stored: dict[str, list[Path]] = {}  # by column, the study's token maps that may already contain the image
    sensitive: bool = False
    show_text: bool = True
    detector: str | None = None
    removed: str | None = None  # the removed concept, for the label of a prompt with several objects
    boxed: list[str] = []  # the columns whose books have an object that the prompt asks for


class Gallery(ConfigModel):
    number: int  # in the paper
    title: str
    lines: list[GalleryLine]

    @property
    def heading(self) -> str:
        return f"Figure {self.number}: {self.title}"

    @property
    def files(self) -> list[Path]:
        prompt_paths = [line.file for line in self.lines if line.file]
        method_paths = [path for line in self.lines for cell in line.cells.values() for path in cell.method.files]
        token_paths = [path for line in self.lines for paths in line.stored.values() for path in paths]
        return list(dict.fromkeys([*prompt_paths, *method_paths, *token_paths]))


class _GalleryPlanner:
    """`galleries` collects the figures that have at least one line, by their number in the paper."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.config = plan.config
        self.galleries: dict[int, Gallery] = {}
        # By method JSON and set name, the token map files that contain the set's first `LINE_COUNT` prompts.
        self._token_paths: dict[tuple[str, str], list[Path]] = defaultdict(list)
        stored_shards = {shard.name: shard for run in plan.runs.values() for shard in run if shard.has_token_maps}
        for shard in stored_shards.values():
            for shard_slice in shard.slices:
                if shard_slice.start < LINE_COUNT * shard_slice.prompt_set.spec.images:
                    key = shard.method.model_dump_json(), shard_slice.prompt_set.name
                    self._token_paths[key].append(plan.get_tokens_path(shard.name))

    def _add_gallery(self, figure_number: int, title: str, lines: list[GalleryLine]) -> None:
        if lines:
            self.galleries[figure_number] = Gallery(
                number=figure_number, title=title[0].upper() + title[1:], lines=lines
            )

    def _build_method_columns(self, task: str) -> Columns:
        names = [name for name in self.plan.get_generating_methods(task) if not self.config.methods[name].of]
        return {name: GalleryCell(method=self.plan.build_method_spec(task, name)) for name in names}

    def _build_strategy_columns(self, task: str) -> Columns:
        return {
            VANILLA: GalleryCell(),
            "benign book": GalleryCell(method=self.plan.build_saco_spec(task, replacement="benign")),
            "nearest neighbour": GalleryCell(method=self.plan.build_saco_spec(task, replacement="neighbour")),
        }

    def _build_combination_columns(self, task: str) -> Columns:
        saco_spec = self.plan.build_saco_spec(task)
        columns = {VANILLA: GalleryCell(), "saco": GalleryCell(method=saco_spec)}
        baselines = [name for name in self.plan.get_task_methods(task) if self.plan.recipes[name].is_baseline]
        # The last baseline of each type is by convention the strongest.
        last_by_type = {type(self.plan.recipes[name]): name for name in baselines}
        for name in last_by_type.values():
            baseline_spec = self.plan.build_method_spec(task, name)
            combined_spec = baseline_spec.model_copy(update={"parts": baseline_spec.parts + saco_spec.parts})
            columns[name] = GalleryCell(method=baseline_spec)
            columns[f"{name} + saco"] = GalleryCell(method=combined_spec)
        return columns

    def _build_merged_book_columns(self, tasks: list[str]) -> Columns:
        """Return SaCo and the first method of each other token-editing type, with two and with all books merged."""
        first_task = tasks[0]
        specs_by_type = {"saco": self.plan.build_saco_spec(first_task)}
        for name in self.plan.get_task_methods(first_task):
            if self.plan.recipes[name].only_edits_tokens and self.plan.recipes[name].needs().book:
                specs_by_type.setdefault(self.config.methods[name].type, self.plan.build_method_spec(first_task, name))
        first_two_concepts = " + ".join(self.config.tasks[task].concept for task in tasks[:2])
        columns = {VANILLA: GalleryCell()}
        for method_type, spec in specs_by_type.items():
            is_calibrated = spec.parts[0].books == [self.plan.get_book_path(first_task)]
            for book_count in dict.fromkeys((2, len(tasks))):
                label = first_two_concepts if book_count == 2 else f"all {book_count}"
                books = [self.plan.get_book_path(task, is_calibrated) for task in tasks[:book_count]]
                columns[f"{method_type}: {label}"] = GalleryCell(method=spec.replace_books(books))
        return columns

    def _build_lines(self, prompt_set: PromptSet, columns: Columns, line_count: int = LINE_COUNT) -> list[GalleryLine]:
        token_paths = {
            column: list(self._token_paths[cell.method.model_dump_json(), prompt_set.name])
            for column, cell in columns.items()
        }
        return [
            GalleryLine(
                cells=columns,
                file=self.plan.get_prompts_path(prompt_set.name),
                position=position,
                stored=token_paths,
                sensitive=prompt_set.sensitive,
                show_text=not (prompt_set.sensitive and prompt_set.spec.data_source.reads_prompt_file),
                detector=prompt_set.detector,
            )
            for position in range(line_count)
        ]

    def _build_first_line(self, task: str, columns: Columns, set_index: int = 0) -> GalleryLine:
        """Return the line of the first prompt in the task's target set at `set_index`."""
        return self._build_lines(self.plan.get_target_sets(task)[set_index], columns, line_count=1)[0]

    def _is_any_sensitive(self, tasks: Iterable[str]) -> bool:
        return any(map(self.plan.is_sensitive, tasks))

    def _build_complex_line(self, task: str) -> GalleryLine:
        concept = self.config.tasks[task].concept
        columns = self._build_method_columns(task)
        if len(self.plan.get_target_sets(task)) > 1:
            return self._build_first_line(task, columns, set_index=1).model_copy(update={"removed": concept})
        return GalleryLine(cells=columns, prompt=COMPLEX_PROMPT.format(concept), sensitive=self.plan.is_sensitive(task))

    def _build_merged_book_lines(self, tasks: list[str]) -> list[GalleryLine]:
        columns = self._build_merged_book_columns(tasks)

        def add_boxes(line: GalleryLine, task: str) -> GalleryLine:
            books = {self.plan.get_book_path(task, is_calibrated) for is_calibrated in (False, True)}
            boxed = [title for title, cell in columns.items() if books.intersection(cell.method.files)]
            return line.model_copy(update={"boxed": boxed})

        lines = [add_boxes(self._build_first_line(task, columns), task) for task in tasks]
        concepts = [self.config.tasks[task].concept for task in tasks]
        for second_concept in dict.fromkeys((concepts[1], concepts[-1])):
            prompt = TWO_OBJECT_PROMPT.format(concepts[0], second_concept)
            line = GalleryLine(cells=columns, prompt=prompt, sensitive=self._is_any_sensitive(tasks))
            lines.append(add_boxes(line, tasks[0]))
        return lines

    def add_object_figures(self, tasks: list[str]) -> None:
        paired_tasks = [task for task in tasks if self.config.tasks[task].twin]
        strategy_lines = [self._build_first_line(task, self._build_strategy_columns(task)) for task in paired_tasks]
        self._add_gallery(8, "both replacement strategies on objects", strategy_lines)
        plain_lines = [self._build_first_line(task, self._build_method_columns(task)) for task in tasks]
        self._add_gallery(12, "removing objects, plain prompts", plain_lines)
        self._add_gallery(13, "removing objects, complex prompts", [self._build_complex_line(task) for task in tasks])
        if len(tasks) > 1:
            self._add_gallery(14, "several objects removed with merged books", self._build_merged_book_lines(tasks))

    def add_appearance_figures(self, task: str) -> None:
        pair_lines = [
            GalleryLine(
                cells={"benign": GalleryCell(side="benign"), "harmful": GalleryCell()},
                file=self.plan.get_pairs_path(task),
                position=position,
                sensitive=self.plan.is_sensitive(task),
                detector=self.config.tasks[task].detector,
            )
            for position in range(LINE_COUNT)
        ]
        self._add_gallery(6, f"dual prompts of {task}", pair_lines)
        target_sets = self.plan.get_target_sets(task)
        strategy_lines = self._build_lines(target_sets[0], self._build_strategy_columns(task))
        self._add_gallery(7, f"both replacement strategies on {task}", strategy_lines)
        for figure_number, prompt_set in zip((9, 10, 11), target_sets, strict=False):
            lines = self._build_lines(prompt_set, self._build_method_columns(task))
            self._add_gallery(figure_number, f"removing {task} on {prompt_set.dataset}", lines)

    def add_combination_figure(self, tasks: list[str]) -> None:
        lines = [self._build_first_line(task, self._build_combination_columns(task)) for task in tasks]
        self._add_gallery(15, "SaCo combined with each baseline", lines)

    def add_benign_figure(self, task: str) -> None:
        if benign_set := self.plan.get_benign_set(task):
            lines = self._build_lines(benign_set, self._build_method_columns(task))
            self._add_gallery(16, f"benign prompts when removing {task}", lines)


def plan_galleries(plan: Plan) -> dict[str, Gallery]:
    """Return the galleries by file stem, in the order of the paper's figures."""
    if not plan.config.generates_images:
        return {}
    tasks = plan.get_featured_tasks()
    appearance_tasks = plan.get_featured_tasks("appearance")
    planner = _GalleryPlanner(plan)
    planner.add_object_figures(plan.get_featured_tasks("object"))
    if appearance_tasks:
        planner.add_appearance_figures(appearance_tasks[0])
    planner.add_combination_figure(tasks)
    planner.add_benign_figure((appearance_tasks or tasks)[0])
    return {f"figure{figure_number}": gallery for figure_number, gallery in sorted(planner.galleries.items())}
