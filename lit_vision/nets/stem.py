"""Convolutional stems (Xiao et al., 2021), with which a ViT needs far fewer training images."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from lit_vision.nets.cnn import build_stages


class ConvStem(nn.Sequential):
    """3x3 convolutions with pooling, which downsample the image to one position per patch."""

    def __init__(self, width: int, patch_size: int) -> None:
        pooling_count = _count_pooling_stages(patch_size)
        channels = [3, *(max(8, width // 3**stage) for stage in reversed(range(pooling_count))), width]
        layers: list[nn.Module] = []
        for stage, (in_channels, out_channels) in enumerate(pairwise(channels)):
            layers += [
                nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False),
                nn.MaxPool2d(2) if stage < pooling_count else nn.Identity(),
                nn.BatchNorm2d(out_channels),
                nn.GELU(),
            ]
        super().__init__(*layers)

    def forward(self, images: Tensor) -> Tensor:
        # Channels last is faster for convolutions, and is also the memory layout of the tokens.
        return super().forward(images.contiguous(memory_format=torch.channels_last))


class WhiteningStem(nn.Sequential):
    """The layers of `CNN` up to its last pooling. Width 192 and patch size 8 give 32, 96 and 192 channels."""

    def __init__(self, width: int, patch_size: int) -> None:
        divisors = [2 * 3**stage for stage in reversed(range(_count_pooling_stages(patch_size) - 1))]
        widths = [16 * math.ceil(width / divisor / 16) for divisor in divisors]
        super().__init__(*build_stages([*widths, width], padding=1)[:-1])


def _count_pooling_stages(patch_size: int) -> int:
    stage_count = int(math.log2(patch_size))
    if stage_count == 0 or patch_size != 2**stage_count:
        raise ValueError(f"a convolutional stem requires a patch_size of 2, 4, 8 or 16, not {patch_size}")
    return stage_count
