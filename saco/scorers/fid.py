"""FID and its standard Inception features, from torch-fidelity."""

import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from saco.core.images import RgbImage
from saco.core.weights import read_weights


def _serialize_weights(path: str | None) -> io.BytesIO:
    """Read the weights at `path`, or the published ones, with the restricted unpickler, and serialize them again.

    torch-fidelity unpickles its argument with `weights_only=False`, so it must never receive the file itself.
    """
    from torch_fidelity.feature_extractor_inceptionv3 import URL_INCEPTION_V3

    if path is None:
        state_dict = torch.hub.load_state_dict_from_url(URL_INCEPTION_V3, map_location="cpu", weights_only=True)
    else:
        state_dict = read_weights(Path(path))
    buffer = io.BytesIO()
    torch.save(state_dict, buffer)
    buffer.seek(0)
    return buffer


class Inception:
    def __init__(self, weights: str | None, device: torch.device) -> None:
        from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

        self.device = device
        network = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], _serialize_weights(weights))
        self.network = network.to(device).eval()

    @torch.inference_mode()
    def extract_features(self, images: Sequence[RgbImage]) -> NDArray[np.float32]:
        """Return n x 2048 features. The batch size is 1, since real photographs differ in size."""
        batches = (torch.tensor(image, device=self.device).permute(2, 0, 1)[None] for image in images)
        return torch.cat([self.network(batch)[0] for batch in batches]).cpu().numpy()


def _compute_statistics(batches: Iterable[NDArray[np.float32]]) -> dict[str, Any]:
    """Compute the mean and covariance from running sums, so that only one batch is in memory at a time."""
    count = 0
    feature_sum = np.zeros(())
    product_sum = np.zeros(())
    for batch in batches:
        features = batch.astype(np.float64)
        count += len(features)
        feature_sum = feature_sum + features.sum(0)
        product_sum = product_sum + features.T @ features
    covariance = (product_sum - np.outer(feature_sum, feature_sum) / count) / (count - 1)
    return {"mu": feature_sum / count, "sigma": covariance}


def compute_frechet_distance(generated: Iterable[NDArray[np.float32]], real: Iterable[NDArray[np.float32]]) -> float:
    """Return the FID of two sets of features, each given in batches of images x features."""
    from torch_fidelity.metric_fid import KEY_METRIC_FID, fid_statistics_to_metric

    metrics = fid_statistics_to_metric(_compute_statistics(generated), _compute_statistics(real), verbose=False)
    return metrics[KEY_METRIC_FID]
