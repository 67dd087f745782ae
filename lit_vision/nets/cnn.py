"""A small CNN that converges in few epochs, based on the description of airbench (Keller Jordan, 2024)."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_vision.nets.cpu_kernels import WinogradConv2d
from lit_vision.support.errors import require, require_range
from lit_vision.support.image_size import Size, to_shape

BATCH_NORM_MOMENTUM = 0.4  # the running statistics must track weights that change quickly


class Whitening(nn.Module):
    """Splits each 2x2 patch into nearly uncorrelated components, and scales them to unit variance.

    In natural images, brightness would otherwise dominate color and edges. The filters are fixed, and each is
    applied with both signs so that the ReLU discards no information.
    """

    out_channels = 24
    filters: Tensor

    def __init__(self, padding: int) -> None:
        super().__init__()
        # Luminance and two opponent colors.
        color_basis = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
        haar_basis = F.normalize(torch.tensor([[1.0, 1], [1, -1]]))  # sum and difference of adjacent pixels
        filters = torch.einsum("ic,jy,kx->ijkcyx", color_basis, haar_basis, haar_basis).flatten(0, 2)
        self.register_buffer("filters", torch.cat([filters, -filters]), persistent=False)
        self.padding = padding
        self.norm = nn.BatchNorm2d(self.out_channels, eps=3e-3, momentum=BATCH_NORM_MOMENTUM, affine=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)  # convolutions are faster in it
        return self.norm(F.conv2d(images, self.filters, padding=self.padding)).relu_()


class Conv(nn.Sequential):
    """Convolution, optional max pooling, batch norm and ReLU. The first filters start as the identity."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, pool: bool = False) -> None:
        conv = WinogradConv2d(
            in_channels, out_channels, kernel_size, padding=(kernel_size - 1) // 2, bias=False
        )
        nn.init.dirac_(conv.weight.data[:in_channels])
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        super().__init__(
            conv,
            nn.MaxPool2d(2) if pool else nn.Identity(),
            nn.BatchNorm2d(out_channels, momentum=BATCH_NORM_MOMENTUM),
            nn.ReLU(inplace=True),
        )


def build_stages(widths: Sequence[int], padding: int) -> list[nn.Module]:
    """Return a whitening layer, then two convolutions per width, the first of which halves the resolution."""
    layers: list[nn.Module] = [Whitening(padding)]
    in_channels = Whitening.out_channels
    for index, width in enumerate(widths):
        kernel_size = 2 if index == 0 else 3  # the first convolution has the highest resolution and cost
        layers += [Conv(in_channels, width, kernel_size, pool=True), Conv(width, width)]
        in_channels = width
    return layers


class CNN(nn.Module):
    """Maps normalized images (batch, 3, height, width) to logits."""

    def __init__(self, num_classes: int, image_size: Size, widths: Sequence[int] = (48, 96, 192)) -> None:
        super().__init__()
        require(
            isinstance(widths, list | tuple) and widths, f"widths must be a list of integers, not {widths}"
        )
        require_range(1, widths=min(widths))
        require_range(2 + 2 ** len(widths), image_size=min(to_shape(image_size)))
        self.features = nn.Sequential(*build_stages(widths, padding=0))
        self.head = nn.Linear(widths[-1], num_classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images).amax(dim=(2, 3)))
