"""The path of each of a study's files in its results directory."""

from pathlib import Path

from saco.core.errors import SacoError
from saco.core.files import slugify
from saco.study.config.sections import BackboneConfig
from saco.study.config.study import Config

ARCHIVE_DIRECTORY = "outdated"
SUBSETS_DIRECTORY = "subsets"
INPUTS_DIRECTORY = "inputs"
IMAGES_BACKBONE = "images"  # the backbone's name in a study that only scores files
RESERVED_DIRECTORIES = (
    *("tables", "figures", "records", "cache", "data", "envs", "trained"),
    *(ARCHIVE_DIRECTORY, SUBSETS_DIRECTORY, INPUTS_DIRECTORY),
)
# The directories of summaries, under the backbone's directory.
SUMMARIES_DIRECTORY = "summaries"
ABLATIONS_DIRECTORY = "ablations"
SWEEPS_DIRECTORY = "sweeps"
CLAIMS_DIRECTORY = "claims"
# Summaries of a part of a task, so that a table depends only on the images that it shows.
HARMFUL_DIRECTORY = "summaries/harmful"
BENIGN_DIRECTORY = "summaries/benign"
VLM_DIRECTORY = "summaries/vlm"  # the harmful images of the methods that the VLM classifies
NO_VLM_DIRECTORY = "summaries/no-vlm"
PARTIAL_DIRECTORIES = (HARMFUL_DIRECTORY, BENIGN_DIRECTORY, VLM_DIRECTORY, NO_VLM_DIRECTORY)
SUMMARY_DIRECTORIES = (
    SUMMARIES_DIRECTORY,
    ABLATIONS_DIRECTORY,
    SWEEPS_DIRECTORY,
    CLAIMS_DIRECTORY,
    *PARTIAL_DIRECTORIES,
)


def _get_backbone_directory_name(backbone: BackboneConfig) -> str:
    name = backbone.name or slugify(Path(backbone.source or IMAGES_BACKBONE).name.replace("-", " ")).replace("_", "-")
    if name.lower() in RESERVED_DIRECTORIES:
        raise SacoError(f"The directory name {name!r} is reserved in results_dir. Set backbone.name to another name.")
    return name


class ResultPaths:
    """`backbone` is the name of the backbone's directory, and `root` is its path.

    `report_directory` holds the page, tables and figures, and `report_root` the summaries. They are `results_dir` and
    `root`, except for a subset, which shares everything else with the whole study.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.backbone = _get_backbone_directory_name(config.backbone)
        self.root = config.results_dir / self.backbone
        subset_name = config.subset.name
        self.report_directory = (
            config.results_dir / SUBSETS_DIRECTORY / subset_name if subset_name else config.results_dir
        )
        self.report_root = self.report_directory / self.backbone
        self.cost_path = self.report_root / "cost.csv"
        self.cache = config.results_dir / "cache"

    def _get_repeat_directory(self, repeat: int | str) -> Path:
        return self.root / "repeats" / str(repeat) if repeat else self.root

    def get_prompts_path(self, prompt_set: str) -> Path:
        return self.root / "prompts" / "sets" / f"{prompt_set}.json"

    def get_pairs_path(self, task: str) -> Path:
        return self.root / "prompts" / "books" / f"{task}.json"

    def get_book_path(self, task: str, calibrated: bool = True, repeat: int | str = 0) -> Path:
        return self._get_repeat_directory(repeat) / ("books" if calibrated else "collected") / f"{task}.safetensors"

    def get_ablation_book_path(self, task: str, share: float) -> Path:
        return self.root / ABLATIONS_DIRECTORY / task / f"share-{share}.safetensors"

    def get_weights_path(self, task: str, method_type: str, method: str, repeat: int | str = 0) -> Path:
        return self._get_repeat_directory(repeat) / method_type / task / f"{method}.safetensors"

    def get_environment_marker(self, pins: Path) -> Path:
        """Return the file that exists once the environment of the requirements file `pins` is installed."""
        return self.config.results_dir / "envs" / pins.stem / "ready"

    def get_tokens_path(self, shard: str) -> Path:
        return self.root / "tokens" / f"{shard}.safetensors"

    def get_scores_path(self, shard: str) -> Path:
        return self.root / "scores" / f"{shard}.parquet"

    def get_answers_path(self, task: str, method: str) -> Path:
        limit = self.config.subset.limit
        return self.root / "answers" / task / (f"{method}.limit{limit}.parquet" if limit else f"{method}.parquet")

    def get_reference_path(self, prompt_set: str) -> Path:
        return self.root / "reference" / f"{prompt_set}.safetensors"

    def get_summary_path(self, task: str, directory: str = SUMMARIES_DIRECTORY) -> Path:
        return self.report_root / directory / f"{task}.csv"

    def get_values_path(self, task: str, directory: str = SUMMARIES_DIRECTORY) -> Path:
        return self.report_root / directory / f"{task}.values.parquet"

    def get_image_list_path(self, task: str, directory: str = SUMMARIES_DIRECTORY) -> Path:
        return self.report_root / directory / f"{task}.images.parquet"

    def get_task_page_path(self, task: str) -> Path:
        return self.report_root / "page" / f"{task}.html"
