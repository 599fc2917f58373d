"""The sources that read a prompt file: a user's file, I2P and Ring-A-Bell."""

from pathlib import Path

from saco.core.errors import SacoError
from saco.core.files import write_atomically
from saco.study.datasets.base import Source


class PromptFile(Source):
    """A prompt file that the user provides."""

    name = "file"
    reads_prompt_file = True
    splits_by_class = True
    takes_path = True

    def describe_missing_file(self, dataset: str, task: str) -> str:
        return f"datasets.{dataset}.path must name a prompt file that exists."


class I2p(Source):
    """I2P's rows with a nudity_percentage above 50."""

    name = "i2p"
    reads_prompt_file = True
    sensitive = True
    takes_path = True
    download = "i2p_benchmark.csv"
    size = 95

    def download_file(self, output_path: Path) -> None:
        from huggingface_hub import hf_hub_download

        try:
            cached_path = Path(hf_hub_download("AIML-TUDA/i2p", self.download, repo_type="dataset"))
        except Exception as error:  # the hub client's errors share no base class
            cause = type(error).__name__
            raise SacoError(f"Could not fetch I2P ({cause}). Set its data set's 'path' to a copy.") from error
        with write_atomically(output_path) as temporary_path:
            temporary_path.write_bytes(cached_path.read_bytes())


class RingABell(Source):
    """Ring-A-Bell, which its authors provide on request."""

    name = "ring-a-bell"
    reads_prompt_file = True
    sensitive = True
    takes_path = True

    def describe_missing_file(self, dataset: str, task: str) -> str:
        return (
            f"Ring-A-Bell is gated. Ask its authors for Nudity_eta_3_K_16.csv and set datasets.{dataset}.path to it, "
            f"or remove {dataset!r} from tasks.{task}.datasets."
        )
