"""2D rotary position embedding (Su et al., 2021), which makes attention depend on relative position."""

import math

import torch
from torch import Tensor, nn

from lit_vision.support.errors import InputError
from lit_vision.support.image_size import Size, to_shape


class Rotary(nn.Module):
    """Rotates pairs of channels: half of them by the patch's row, and half by its column.

    Args:
        head_dim: The number of channels in each attention head.
        grid: The number of patches along each side of a square image, or (rows, columns).
        num_prefix_tokens: The number of class and register tokens, which precede the patches unrotated.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, head_dim: int, grid: Size, num_prefix_tokens: int = 0) -> None:
        super().__init__()
        self.num_prefix_tokens = num_prefix_tokens
        row_count, column_count = to_shape(grid)
        positions = torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count))  # (patches, 2)
        frequencies = torch.logspace(math.log10(1.5), math.log10(0.05), head_dim // 4)  # radians per patch
        angles = (positions[:, :, None] * frequencies).flatten(1)
        self.register_buffer("cos", angles.cos(), persistent=False)  # (patches, head_dim / 2)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, vectors: Tensor) -> Tensor:
        """Rotate the patch tokens, which come last in `vectors`: (batch, heads, tokens, head_dim)."""
        token_count = vectors.shape[-2]
        patch_start = token_count - len(self.cos)
        if patch_start < self.num_prefix_tokens:
            raise InputError(
                f"rotary position embedding requires all {self.num_prefix_tokens + len(self.cos)} tokens, "
                f"but got {token_count}, whose positions are unknown. "
                "To drop tokens, set --model.rotary false"
            )
        if patch_start == 0:
            return self._rotate(vectors)
        return torch.cat([vectors[..., :patch_start, :], self._rotate(vectors[..., patch_start:, :])], dim=-2)

    def _rotate(self, patches: Tensor) -> Tensor:
        pairs = patches.unflatten(-1, (-1, 2))  # (batch, heads, patches, head_dim / 2, 2)
        if pairs.dtype != torch.float64 and not torch.compiler.is_compiling():
            # One complex multiplication computes the same rotation in a single pass.
            rotated = torch.view_as_complex(pairs.float()) * torch.complex(self.cos.float(), self.sin.float())
            return torch.view_as_real(rotated).flatten(-2).to(patches.dtype)
        x, y = pairs.unbind(-1)
        return torch.stack([x * self.cos - y * self.sin, x * self.sin + y * self.cos], dim=-1).flatten(-2)
