"""The parts of a model that generate token maps."""

from dataclasses import dataclass

import torch

from saco.core.errors import SacoError
from saco.core.images import Grid
from saco.engine.pyramid import Pyramid
from saco.engine.text_encoder import TextEncoder
from saco.infinity.schedules import Schedule
from saco.infinity.transformer import Transformer


@dataclass(frozen=True)
class Backbone:
    """A model without its VAE: everything that the sampling loop needs to generate token maps.

    - `identity`: "name@fingerprint". The fingerprint identifies the weights.
    - `text`: the text encoder.
    - `pyramid`: converts between token maps and latent features.
    - `transformer`, `schedule`: specific to Infinity, for methods that edit weights or read attention layers. Other
      code uses the properties.
    """

    identity: str
    transformer: Transformer
    text: TextEncoder
    schedule: Schedule
    pyramid: Pyramid

    @property
    def device(self) -> torch.device:
        """The device that holds the weights."""
        return self.transformer.device

    @property
    def dtype(self) -> torch.dtype:
        """The precision of the transformer's matrix products."""
        return self.transformer.dtype

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The height and width of each scale's token map, from coarse to fine. Scale k has `grids[k - 1]`."""
        return self.schedule.grids

    @property
    def scale_count(self) -> int:
        """The number of scales, which is also the number of the last scale."""
        return len(self.grids)

    @property
    def bit_count(self) -> int:
        """The number of bits per token."""
        return self.transformer.shape.bits

    @property
    def block_count(self) -> int:
        """The number of transformer blocks."""
        return self.transformer.shape.depth

    @property
    def hidden_size(self) -> int:
        """The number of channels of a hidden state."""
        return self.transformer.shape.width

    @property
    def parameter_count(self) -> int:
        """The number of values in the transformer's weights."""
        return sum(parameter.numel() for parameter in self.transformer.parameters())

    @property
    def parameter_bytes(self) -> int:
        """The memory that the transformer's weights occupy."""
        return sum(parameter.nbytes for parameter in self.transformer.parameters())

    def check_identity(self, identity: str, description: str) -> None:
        """Raise `SacoError`, starting with `description`, unless `identity` has this model's fingerprint."""
        if identity.rpartition("@")[2] != self.identity.rpartition("@")[2]:
            raise SacoError(
                f"{description} was made with the model {identity}, and cannot be used with {self.identity}."
            )
