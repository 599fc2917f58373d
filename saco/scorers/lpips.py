"""LPIPS: the perceptual distance between an image and the vanilla image of the same prompt and seed."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from saco.core.batches import batched
from saco.core.devices import select_scorer_dtype
from saco.core.errors import SacoError, wrap_load_errors
from saco.core.hub import HubFiles
from saco.core.images import RgbImage, from_pixels
from saco.core.weights import read_weights
from saco.core.winograd import select_convolution
from saco.safety.user_images import resize_image
from saco.scorers.base import RateFunction, Rater
from saco.scorers.metrics import METRICS

VGG = HubFiles("timm/vgg16.tv_in1k", ("model.safetensors",))  # torchvision's weights
STAGE_CONVOLUTIONS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # indices of layers in those weights
CHANNEL_WEIGHTS_FILE = "torchmetrics/functional/image/lpips_models/vgg.pth"
INPUT_MEAN, INPUT_DEVIATION = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)  # ImageNet's, for pixels in [-1, 1]
MIN_SIDE_PIXELS = 2 ** (len(STAGE_CONVOLUTIONS) - 1)  # each later stage halves the sides
BATCH_PIXELS = 100_000  # smaller images are batched up to this many pixels
CHUNK_ELEMENTS = 2**19  # of the features that are compared at once on a CPU, so that they stay in its cache
NORM_EPSILON = 1e-8


def _load_convolution(weights: dict[str, Tensor], index: int) -> nn.Conv2d:
    state = {name: weights[f"features.{index}.{name}"] for name in ("weight", "bias")}
    output_channels, input_channels = state["weight"].shape[:2]
    layer = nn.Conv2d(input_channels, output_channels, 3, padding=1, device="meta")
    layer.load_state_dict(state, assign=True)
    return layer


def _load_stages(path: Path | None, device: torch.device, dtype: torch.dtype) -> list[nn.Sequential]:
    """Return VGG-16's convolutional layers, in the five stages whose outputs LPIPS compares."""
    from huggingface_hub import hf_hub_download

    stages: list[nn.Sequential] = []
    with wrap_load_errors(f"LPIPS's VGG-16 from {path or VGG.repository}"):
        weights = read_weights(path or Path(hf_hub_download(VGG.repository, VGG.files[0])))
        for indices in STAGE_CONVOLUTIONS:
            stage = nn.Sequential(nn.MaxPool2d(2)) if stages else nn.Sequential()
            for index in indices:
                layer = _load_convolution(weights, index)
                layer.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
                stage.extend([select_convolution(layer), nn.ReLU(inplace=True)])
            stages.append(stage)
    return stages


def _load_channel_weights(device: torch.device) -> list[Tensor]:
    """Return LPIPS's learned weights of each stage, from torchmetrics' package, which takes seconds to import."""
    weights = read_weights(Path(str(distribution("torchmetrics").locate_file(CHANNEL_WEIGHTS_FILE))))
    return [weights[f"lin{stage}.model.1.weight"].flatten().to(device) for stage in range(len(STAGE_CONVOLUTIONS))]


def _compute_stage_distances(features: Tensor, channel_weights: Tensor) -> Tensor:
    """Return the distance of each pair of `features`, 2B x channels x h x w: B baselines, followed by B images."""
    cells = features.permute(0, 2, 3, 1).unflatten(0, (2, -1))
    total = torch.zeros((), device=features.device)
    for chunk in cells.chunk(-(-cells.numel() // CHUNK_ELEMENTS) if features.is_cpu else 1, 2):
        norms = torch.linalg.vector_norm(chunk.float(), dim=-1, keepdim=True)
        scales = (norms.square() + NORM_EPSILON).rsqrt()
        differences = (chunk[0] * scales[0]).addcmul_(chunk[1], scales[1], value=-1)
        total = total + (differences.square_().sum((1, 2)) * channel_weights).sum(1)
    return total / features[0, 0].numel()


class _LpipsModel:
    """Computes the same function as torchmetrics' LPIPS, in fewer operations and passes over memory."""

    def __init__(self, vgg_path: Path | None, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._stages = _load_stages(vgg_path, device, dtype)
        self._channel_weights = _load_channel_weights(device)
        self._mean, self._deviation = torch.tensor([INPUT_MEAN, INPUT_DEVIATION], device=device)[..., None, None]

    @torch.inference_mode()
    def compute_distances(self, baselines: Sequence[RgbImage], images: Sequence[RgbImage]) -> list[float]:
        """All `baselines` and `images` have one size."""
        pixels = torch.from_numpy(np.stack([*baselines, *images])).to(self._device)
        features = ((from_pixels(pixels) - self._mean) / self._deviation).to(self._dtype)
        distances = []
        for stage, channel_weights in zip(self._stages, self._channel_weights, strict=True):
            features = stage(features)
            distances.append(_compute_stage_distances(features, channel_weights))
        return torch.stack(distances).sum(0).tolist()

    def rate_images(self, baselines: Sequence[RgbImage], images: Sequence[RgbImage]) -> list[float]:
        """Return each image's distance from its baseline, at the baseline's size."""
        distances = np.zeros(len(images))
        indices_by_size = defaultdict(list)
        for index, (baseline, image) in enumerate(zip(baselines, images, strict=True)):
            if not np.array_equal(baseline, image):
                indices_by_size[baseline.shape[0], baseline.shape[1]].append(index)
        for size, indices in indices_by_size.items():
            if min(size) < MIN_SIDE_PIXELS:
                raise SacoError(
                    f"LPIPS needs at least {MIN_SIDE_PIXELS} pixels a side, but a reference image is "
                    f"{size[1]} x {size[0]}. Use larger images, or --config scorers.lpips=null."
                )
            for batch in batched(indices, max(BATCH_PIXELS // math.prod(size), 1)):
                resized = [resize_image(Image.fromarray(images[index]), size) for index in batch]
                distances[list(batch)] = self.compute_distances([baselines[index] for index in batch], resized)
        return distances.tolist()


@dataclass(frozen=True)
class Lpips(Rater):
    name = "lpips"
    title = f"{METRICS[name].title} (VGG-16)"
    limits = METRICS[name].limits
    roles = ("benign", "harmful")
    compares = True

    weights: Path | None = None  # of VGG-16; downloaded from the hub if None
    precision: Literal["fp32", "bf16", "fastest"] = "fp32"

    def list_model_files(self) -> list[Path | HubFiles]:
        return [self.weights or VGG]

    def load(self, device: torch.device, environment: Path | None) -> RateFunction:
        dtype = select_scorer_dtype(self.precision, device)
        return _LpipsModel(self.weights, device, dtype).rate_images
