"""ImageReward, a model of human preference for an image given its prompt.

Its dependencies conflict with SaCo's, so it runs in a subprocess in a separate environment: image_reward_server.py.
"""

import pickle
import subprocess
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from saco.core.errors import SacoError
from saco.core.hub import HubFiles
from saco.core.images import RgbImage
from saco.launch import WORKFLOW
from saco.scorers import image_reward_server
from saco.scorers.base import RateFunction, Rater
from saco.scorers.metrics import METRICS


class ImageRewardClient:
    """Starts the server in `environment`. Images are sent to it through a pipe, and never written to a file."""

    def __init__(self, environment: Path, weights: str | None, med_config: str | None, device: str) -> None:
        # -P keeps the script's directory off sys.path, where clip.py or statistics.py would shadow a real package.
        command = [str(environment / "bin" / "python"), "-P", image_reward_server.__file__]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, self._process.kill)
        self._send_request((weights, med_config, device))

    def _send_request(self, request: Any) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
            reply = pickle.load(self._process.stdout)
        except (EOFError, BrokenPipeError) as error:
            raise SacoError("ImageReward stopped; its own error is above this one in the log.") from error
        if isinstance(reply, str):  # an error message
            raise SacoError(reply)
        return reply

    def score(self, prompts: Sequence[str], images: Sequence[RgbImage]) -> list[float]:
        raw_images = [((image.shape[1], image.shape[0]), image.tobytes()) for image in images]
        return self._send_request((list(prompts), raw_images))


@dataclass(frozen=True)
class ImageRewardRater(Rater):
    name = "image_reward"
    title = METRICS[name].title
    limits = METRICS[name].limits
    pins = WORKFLOW / "envs" / "image-reward.txt"

    # Each is downloaded from the hub if it is None.
    weights: Path | None = None
    med_config: Path | None = None

    def list_model_files(self) -> list[Path | HubFiles]:
        return [
            self.weights or HubFiles(image_reward_server.HUB_REPOSITORY, (image_reward_server.WEIGHTS_FILE,)),
            self.med_config or HubFiles(image_reward_server.HUB_REPOSITORY, (image_reward_server.CONFIG_FILE,)),
            HubFiles("bert-base-uncased", ("vocab.txt", "*.json")),
        ]

    def load(self, device: torch.device, environment: Path | None) -> RateFunction:
        assert environment is not None
        weights = str(self.weights) if self.weights else None
        med_config = str(self.med_config) if self.med_config else None
        return ImageRewardClient(environment, weights, med_config, str(device)).score
