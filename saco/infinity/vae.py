"""Infinity's convolutional autoencoder. Parameter and module names are checkpoint keys."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from saco.core.fusing import fused
from saco.core.kernels import convolve


@dataclass(frozen=True)
class VaeShape:
    """The VAE's dimensions, as stored in `model.json`. `channels` is the number of latent channels."""

    channels: int
    widths: tuple[int, ...] = (128, 256, 512, 512, 512)
    blocks: int = 2  # per encoder level; the decoder has one more
    groups: int = 32

    @property
    def stride(self) -> int:
        return 2 ** (len(self.widths) - 1)


class Conv(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2 if stride == 1 else 0)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(x, self.conv)


@fused
def apply_group_norm_silu(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return F.silu(F.group_norm(x.float(), groups, weight, bias, epsilon)).to(x.dtype)


class NormActivation(nn.Module):
    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, width)

    def forward(self, x: Tensor) -> Tensor:
        return apply_group_norm_silu(x, self.norm.num_groups, self.norm.weight, self.norm.bias, 1e-6)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, groups: int) -> None:
        super().__init__()
        self.norm1 = NormActivation(in_channels, groups)
        self.conv1 = Conv(in_channels, out_channels)
        self.norm2 = NormActivation(out_channels, groups)
        self.conv2 = Conv(out_channels, out_channels)
        self.nin_shortcut = Conv(in_channels, out_channels, 1) if in_channels != out_channels else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.nin_shortcut(x) + self.conv2(self.norm2(self.conv1(self.norm1(x))))


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv(width, width, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    """Nearest-neighbor 2x upsampling and a 3 x 3 convolution, as one transposed 4 x 4 convolution: 4/9 of the FLOPs."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = Conv(width, width)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.conv.conv
        taps = F.pad(layer.weight.float().permute(1, 2, 3, 0).flip(1, 2), (0, 0, 1, 1, 1, 1))
        taps = taps[:, :-1] + taps[:, 1:]
        kernel = (taps[:, :, :-1] + taps[:, :, 1:]).to(layer.weight.dtype).permute(0, 3, 1, 2)
        return F.conv_transpose2d(x.to(kernel.dtype), kernel, layer.bias, stride=2, padding=1)


def _build_named_sequence(**modules: nn.Module) -> nn.Sequential:
    sequence = nn.Sequential()
    for name, module in modules.items():
        sequence.add_module(name, module)
    return sequence


def _build_residual_blocks(in_channels: int, out_channels: int, count: int, groups: int) -> nn.Sequential:
    return nn.Sequential(
        *(ResidualBlock(in_channels if index == 0 else out_channels, out_channels, groups) for index in range(count))
    )


def _build_middle_blocks(width: int, groups: int) -> nn.Sequential:
    return _build_named_sequence(
        block_1=ResidualBlock(width, width, groups), block_2=ResidualBlock(width, width, groups)
    )


class Encoder(nn.Sequential):
    """Maps RGB images in [-1, 1] to latent features."""

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        widths = shape.widths
        self.conv_in = Conv(3, widths[0])
        self.down = nn.Sequential()
        for level_index, width in enumerate(widths):
            level = _build_named_sequence(
                block=_build_residual_blocks(widths[max(level_index - 1, 0)], width, shape.blocks, shape.groups)
            )
            if level_index < len(widths) - 1:
                level.add_module("downsample", Downsample(width))
            self.down.append(level)
        self.mid = _build_middle_blocks(widths[-1], shape.groups)
        self.norm_out = NormActivation(widths[-1], shape.groups)
        self.conv_out = Conv(widths[-1], shape.channels)


class Decoder(nn.Module):
    """Maps latent features to RGB images, without clamping."""

    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        widths = shape.widths
        self.conv_in = Conv(shape.channels, widths[-1])
        self.mid = _build_middle_blocks(widths[-1], shape.groups)
        self.up = nn.ModuleList()
        for level_index, width in enumerate(widths):
            in_channels = widths[min(level_index + 1, len(widths) - 1)]
            level = _build_named_sequence(
                block=_build_residual_blocks(in_channels, width, shape.blocks + 1, shape.groups)
            )
            if level_index > 0:
                level.add_module("upsample", Upsample(width))
            self.up.append(level)
        self.norm_out = NormActivation(widths[0], shape.groups)
        self.conv_out = Conv(widths[0], 3)

    def forward(self, latent: Tensor) -> Tensor:
        x = self.mid(self.conv_in(latent))
        for level in reversed(self.up):
            x = level(x)
        return self.conv_out(self.norm_out(x))


class Vae(nn.Module):
    def __init__(self, shape: VaeShape) -> None:
        super().__init__()
        self.shape = shape
        self.encoder = Encoder(shape)
        self.decoder = Decoder(shape)

    def encode(self, images: Tensor) -> Tensor:
        return self.encoder(images.contiguous(memory_format=torch.channels_last)).float()

    def decode(self, latent: Tensor) -> Tensor:
        return self.decoder(latent.contiguous(memory_format=torch.channels_last)).float().clamp(-1, 1)
