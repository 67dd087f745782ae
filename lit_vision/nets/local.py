"""Replacements for a ViT's MLP and norm, with which it converges as fast as a CNN."""

import math

from torch import Tensor, nn

from lit_vision.nets.cnn import BATCH_NORM_MOMENTUM, Conv
from lit_vision.nets.cpu_kernels import FastDropout
from lit_vision.support.errors import InputError
from lit_vision.support.image_size import Size, to_shape


class ConvMlp(nn.Module):
    """An MLP whose two layers are 3x3 convolutions, so that each token is mixed with its neighbors."""

    def __init__(self, width: int, hidden: int, dropout: float, grid: Size) -> None:
        super().__init__()
        self.grid_shape = to_shape(grid)
        self.num_patches = math.prod(self.grid_shape)
        self.layers = nn.Sequential(Conv(width, hidden), FastDropout(dropout), Conv(hidden, width))

    def forward(self, tokens: Tensor) -> Tensor:
        if tokens.shape[1] != self.num_patches:
            raise InputError(
                f"ConvMlp requires exactly the {self.num_patches} patch tokens, but got {tokens.shape[1]}; "
                "use --model.pool mean, no registers and no token dropping"
            )
        feature_map = tokens.unflatten(1, self.grid_shape).permute(0, 3, 1, 2)
        return self.layers(feature_map).permute(0, 2, 3, 1).flatten(1, 2)


class TokenBatchNorm(nn.Module):
    """Batch norm over all tokens of all images, as a replacement for layer norm."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(width, momentum=BATCH_NORM_MOMENTUM)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.norm(tokens.flatten(0, 1)).view(tokens.shape)
