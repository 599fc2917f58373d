"""3 x 3 convolutions by Winograd's minimal filtering algorithm F(4 x 4, 3 x 3) (Lavin and Gray, 2016), for CPUs.

A tile of 4 x 4 outputs takes 36 multiplications per channel pair instead of 144. The relative error in fp32 is 1e-5.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

OUTPUT_TILE, INPUT_TILE = 4, 6  # sides, in pixels
TILES_PER_CHUNK = 256  # enough to amortize reading the weights, and few enough to stay in the CPU's cache
MIN_INPUT_CHANNELS = 64  # with fewer, the transforms cost as much as they save

# The one-dimensional transforms, for the interpolation points 0, 1, -1, 2, -2 and infinity.
_INPUT_TRANSFORM = torch.tensor(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    dtype=torch.float32,
)
_FILTER_TRANSFORM = torch.tensor(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    dtype=torch.float32,
)
_OUTPUT_TRANSFORM = torch.tensor(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], dtype=torch.float32
)


def _transform_tiles(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Apply `matrix`, m x n, to the first two axes of `tiles`, n x n x ..., and return (m x m) x the other axes."""
    output_side, input_side = matrix.shape
    by_row = (matrix @ tiles.reshape(input_side, -1)).view(output_side, input_side, -1)
    return (matrix @ by_row).view(output_side**2, -1)


class WinogradConv2d(nn.Module):
    """Computes `layer`, a fp32 3 x 3 convolution with a padding of 1 and a bias, on a CPU and without gradients."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        assert layer.bias is not None
        filters = _transform_tiles(_FILTER_TRANSFORM, layer.weight.detach().permute(2, 3, 1, 0))
        self._filters = filters.view(-1, layer.in_channels, layer.out_channels)
        self._bias = layer.bias.detach()

    def forward(self, images: Tensor) -> Tensor:
        """`images` are B x channels x H x W. The result is channels-last."""
        batch_size, _, height, width = images.shape
        position_count, input_channels, output_channels = self._filters.shape
        padding = (0, 0, 1, 1 + -width % OUTPUT_TILE, 1, 1 + -height % OUTPUT_TILE)
        padded = F.pad(images.permute(0, 2, 3, 1), padding)
        # 6 x 6 x tile rows x B x tile columns x channels
        tiles = padded.unfold(1, INPUT_TILE, OUTPUT_TILE).unfold(2, INPUT_TILE, OUTPUT_TILE).permute(4, 5, 1, 0, 2, 3)
        row_count, column_count = tiles.shape[2], tiles.shape[4]
        output = images.new_empty(batch_size, row_count, OUTPUT_TILE, column_count, OUTPUT_TILE, output_channels)
        output_tiles = output.permute(2, 4, 1, 0, 3, 5)
        chunk_count = max(round(row_count * batch_size * column_count / TILES_PER_CHUNK), 1)
        for source, target in zip(tiles.chunk(chunk_count, 2), output_tiles.chunk(chunk_count, 2), strict=True):
            transformed = _transform_tiles(_INPUT_TRANSFORM, source).view(position_count, -1, input_channels)
            products = (transformed @ self._filters).unflatten(0, (INPUT_TILE, INPUT_TILE))
            torch.add(_transform_tiles(_OUTPUT_TRANSFORM, products).view(target.shape), self._bias, out=target)
        return output.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)


def select_convolution(layer: nn.Module) -> nn.Module:
    """Return a `WinogradConv2d` for `layer` if that applies to it and is faster, and otherwise `layer` itself."""
    if type(layer) is not nn.Conv2d or not layer.weight.is_cpu or layer.weight.dtype != torch.float32:
        return layer
    options = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    is_supported = options == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros") and layer.bias is not None
    return WinogradConv2d(layer) if is_supported and layer.in_channels >= MIN_INPUT_CHANNELS else layer
