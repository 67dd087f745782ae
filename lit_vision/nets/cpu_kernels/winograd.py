"""3x3 convolution by Winograd's minimal filtering (Lavin and Gray, 2016), for fp32 training on a CPU.

A convolution is a product of polynomials. They are evaluated at a few points, multiplied pointwise and
interpolated, so an 8x8 tile takes 100 multiplications per pair of channels instead of 576.
"""

import math
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_TILE_SIZE = 8  # larger tiles save little more, and lose precision
INTERPOLATION_POINTS = (0, 1, -1, 2, -1 / 2, 1 / 2, -2, 4, -1 / 4)  # and infinity


def convolve(images: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.conv2d(images, weight, padding=1)` for square images, to about four significant digits."""
    batch_size, in_channels, size, _ = images.shape
    out_channels = len(weight)
    tile_count = math.ceil(size / MAX_TILE_SIZE)  # per axis
    tile_size = math.ceil(size / tile_count)
    point_count = tile_size + 2
    input_transform, kernel_transform, output_transform = _build_transforms(tile_size, tile_count, size)

    inputs = _transform_axis(input_transform, images.permute(2, 3, 0, 1).reshape(size, size, -1))
    inputs = _transform_axis(input_transform, inputs.view(size, point_count, -1).transpose(0, 1))
    inputs = inputs.view(point_count**2, -1, in_channels)
    kernels = _transform_both_axes(kernel_transform, weight.permute(3, 2, 1, 0))
    kernels = kernels.view(point_count**2, in_channels, out_channels)
    products = (inputs @ kernels).view(point_count, point_count, -1)

    tiles = _transform_both_axes(output_transform, products)
    tiles = tiles.view(tile_size, tile_size, tile_count, tile_count, batch_size, out_channels)
    padded_size = tile_count * tile_size
    output = tiles.permute(4, 2, 1, 3, 0, 5).contiguous()
    output = output.view(batch_size, padded_size, padded_size, out_channels)
    return output[:, :size, :size].contiguous().permute(0, 3, 1, 2)  # channels last


def _transform_axis(matrix: Tensor, batch: Tensor) -> Tensor:
    """Multiply along axis 1. `matrix @ batch` would copy the batch to fold it into a single matmul."""
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _transform_both_axes(matrix: Tensor, tensor: Tensor) -> Tensor:
    """Multiply along axis 0, then along axis 1."""
    return _transform_axis(matrix, (matrix @ tensor.flatten(1)).view(len(matrix), len(tensor), -1))


@cache
def _build_transforms(tile_size: int, tile_count: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices for one axis: pixels to (points, tiles), kernel to points, and points to a tile."""

    def build_vandermonde(coefficient_count: int) -> Tensor:
        points = torch.tensor(INTERPOLATION_POINTS[: tile_size + 1]).double()
        powers = points[:, None] ** torch.arange(coefficient_count)
        return torch.cat([powers, torch.eye(coefficient_count)[-1:]])  # the last row is for infinity

    padded = F.pad(torch.eye(size).double(), (1, tile_count * tile_size + 1 - size))
    windows = padded.unfold(1, tile_size + 2, tile_size)  # (pixel, tile, position in the window)
    input_transform = (windows @ build_vandermonde(tile_size + 2).inverse()).permute(2, 1, 0).flatten(0, 1)
    kernel_transform = build_vandermonde(3)
    output_transform = build_vandermonde(tile_size).T
    return (
        input_transform.float().contiguous(),
        kernel_transform.float(),
        output_transform.float().contiguous(),
    )
