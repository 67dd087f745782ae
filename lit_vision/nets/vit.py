"""A Vision Transformer (Dosovitskiy et al., 2021)."""

import math
import warnings
from collections.abc import Iterable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lit_vision.nets.rotary import Rotary
from lit_vision.nets.stem import ConvStem, WhiteningStem
from lit_vision.support.errors import require, require_multiple, require_range
from lit_vision.support.image_size import Size, normalize_size, require_whole_patches, to_shape


class Attention(nn.Module):
    """Multi-head self-attention. Only the tokens in `output_slice` are used as queries."""

    def __init__(self, width: int, heads: int, dropout: float, rotary: Rotary | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.rotary = rotary
        self.dropout = dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_function = F.scaled_dot_product_attention  # `apply_cpu_kernels` sets an equivalent
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Tensor, output_slice: slice) -> Tensor:
        qkv = self.qkv(tokens).unflatten(-1, (3, self.heads, -1))  # (batch, tokens, 3, heads, head_dim)
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if self.rotary is not None:
            query = self.rotary(query)
            key = self.rotary(key)
        dropout = self.dropout if self.training else 0.0
        attended = self.attend(query[:, :, output_slice], key, value, dropout)
        return self.out(attended.transpose(1, 2).flatten(2))  # (batch, queries, width)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """Compute softmax(query @ key.mT / sqrt(head_dim)) @ value, each (batch, heads, tokens, head_dim)."""
        return self.attention_function(query, key, value, dropout_p=dropout)


class Mlp(nn.Module):
    """Two linear layers, applied to each token independently."""

    def __init__(self, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden)
        self.dropout = nn.Dropout(dropout)
        self.out = nn.Linear(hidden, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out(self.dropout(F.gelu(self.up(tokens))))


class Residual(nn.Module):
    """Adds a branch's output to the tokens, after dropout, LayerScale and stochastic depth."""

    def __init__(self, width: int, dropout: float, drop_path: float, layer_scale: float | None) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.drop_path = drop_path
        self.scale = None if layer_scale is None else nn.Parameter(torch.full((width,), float(layer_scale)))

    def forward(self, tokens: Tensor, update: Tensor) -> Tensor:
        update = self.dropout(update)
        if self.scale is not None:
            update = update * self.scale
        if self.training and self.drop_path:  # drop the entire branch, independently for each image
            update = update * F.dropout(update.new_ones(len(update), 1, 1), self.drop_path)
        return tokens + update


class Block(nn.Module):
    """A pre-norm transformer block. It attends to all tokens, and returns those in `output_slice`."""

    def __init__(
        self,
        attention: Attention,
        width: int,
        mlp_ratio: float,
        dropout: float,
        drop_path: float,
        layer_scale: float | None,
    ) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width, eps=1e-6)
        self.attention = attention
        self.add_attention = Residual(width, dropout, drop_path, layer_scale)
        self.mlp_norm = nn.LayerNorm(width, eps=1e-6)
        self.mlp = Mlp(width, int(width * mlp_ratio), dropout)
        self.add_mlp = Residual(width, dropout, drop_path, layer_scale)

    def forward(self, tokens: Tensor, output_slice: slice) -> Tensor:
        shortcut = tokens[:, output_slice]
        tokens = self.add_attention(shortcut, self.attention(self.attention_norm(tokens), output_slice))
        return self.add_mlp(tokens, self.mlp(self.mlp_norm(tokens)))


class ViT(nn.Module):
    """Maps normalized images (batch, 3, height, width) to logits."""

    def __init__(
        self,
        num_classes: int,
        image_size: Size,
        patch_size: int = 4,
        width: int = 256,
        depth: int = 6,
        heads: int = 8,
        mlp_ratio: float = 4.0,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
        pool: Literal["class", "mean"] = "class",
        registers: int = 0,
        stem: Literal["patch", "conv", "whitening"] = "patch",
        rotary: bool = False,
        zero_init: bool = False,
        grad_checkpointing: bool = False,
    ) -> None:
        """Build the layers.

        Args:
            num_classes: The number of output logits.
            image_size: The edge length of a square input, or its (height, width), in pixels.
            patch_size: The height and width, in pixels, of the patch that becomes one token.
            width: The embedding dimension of each token.
            depth: The number of transformer blocks.
            heads: The number of attention heads in each block. It must divide the width.
            mlp_ratio: The hidden dimension of each MLP, as a multiple of the width.
            dropout: The dropout probability for the embeddings, attention and MLPs.
            drop_path: The stochastic depth probability of the last block. It rises linearly from 0.
            layer_scale: The initial value of LayerScale on each residual branch; null disables it.
            pool: The input of the head: a class token, or the mean of the patch tokens.
            registers: The number of learned register tokens, which the head ignores (Darcet et al., 2024).
            stem: The patch embedding: a linear projection, a few convolutions, or the fast CNN's layers.
            rotary: Add rotary position embedding to attention.
            zero_init: Initialize the output layer of each residual branch, and the head, to zero.
            grad_checkpointing: Save memory by recomputing each block in the backward pass.
        """
        super().__init__()
        require_range(1, patch_size=patch_size, width=width, depth=depth, heads=heads)
        require_range(1 / width, mlp_ratio=mlp_ratio)
        require_range(0, 0.99, dropout=dropout, drop_path=drop_path)
        require_range(0, registers=registers)
        require_whole_patches(image_size, patch_size)
        require_multiple("width", width, "heads", heads)
        if rotary:
            require_multiple("width", width, "4 x heads =", 4 * heads)
        image_height, image_width = to_shape(image_size)
        self.grid_shape = (image_height // patch_size, image_width // patch_size)  # rows and columns
        self.grid = normalize_size(self.grid_shape)  # an integer for a square
        self.num_patches = math.prod(self.grid_shape)
        if self.num_patches <= 4:
            warnings.warn(
                f"patch_size {patch_size} leaves only {self.num_patches} tokens, too few for attention to "
                f"help; try {max(1, min(image_height, image_width) // 8)}",
                stacklevel=2,
            )
        num_class_tokens = 1 if pool == "class" else 0
        self.num_prefix_tokens = num_class_tokens + registers
        self.grad_checkpointing = grad_checkpointing

        if stem == "patch":
            self.patches: nn.Module = nn.Conv2d(3, width, kernel_size=patch_size, stride=patch_size)
        elif stem == "conv":
            self.patches = ConvStem(width, patch_size)
        else:
            self.patches = WhiteningStem(width, patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width)) if num_class_tokens else None
        # The whitening stem needs no position embedding, because its zero padding encodes position.
        num_positions = 0 if stem == "whitening" else num_class_tokens + self.num_patches
        self.positions = nn.Parameter(0.02 * torch.randn(1, num_positions, width)) if num_positions else None
        self.registers = nn.Parameter(0.02 * torch.randn(1, registers, width)) if registers else None
        self.dropout = nn.Dropout(dropout)

        rotary_embedding = Rotary(width // heads, self.grid, self.num_prefix_tokens) if rotary else None
        self.blocks = nn.ModuleList()
        for block_drop_path in torch.linspace(drop_path if depth == 1 else 0, drop_path, depth).tolist():
            attention = Attention(width, heads, dropout, rotary_embedding)
            self.blocks.append(Block(attention, width, mlp_ratio, dropout, block_drop_path, layer_scale))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.head = nn.Linear(width, num_classes)
        self._init_weights(zero_init)

    def _init_weights(self, zero_init: bool) -> None:
        linears = {name: module for name, module in self.named_modules() if isinstance(module, nn.Linear)}
        for linear in linears.values():
            nn.init.xavier_uniform_(linear.weight)  # a narrow ViT converges slowly with the usual std of 0.02
            nn.init.zeros_(linear.bias)
        nn.init.trunc_normal_(self.head.weight, std=0.02)
        for name, linear in linears.items():
            if zero_init and name.endswith(("out", "head")):  # each block starts as the identity
                nn.init.zeros_(linear.weight)

    def embed(self, images: Tensor) -> Tensor:
        """Return (batch, tokens, width): the class token, the registers, then the patches row by row."""
        batch_size = images.shape[0]
        tokens = self.patches(images).flatten(2).transpose(1, 2)
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(batch_size, -1, -1), tokens], dim=1)
        if self.positions is not None:
            tokens = tokens + self.positions
        if self.registers is not None:
            class_tokens = tokens[:, : -self.num_patches]
            patch_tokens = tokens[:, -self.num_patches :]
            tokens = torch.cat([class_tokens, self.registers.expand(batch_size, -1, -1), patch_tokens], dim=1)
        return self.dropout(tokens)

    def encode(self, tokens: Tensor, blocks: Iterable[nn.Module]) -> Tensor:
        """Apply `blocks`, which is `self.blocks` or a slice of it."""
        for block in blocks:
            # The head uses only the class token, so the last block does not compute the other outputs.
            is_class_token_only = self.class_token is not None and block is self.blocks[-1]
            output_slice = slice(1) if is_class_token_only else slice(None)
            if self.grad_checkpointing and torch.is_grad_enabled():
                tokens = checkpoint(block, tokens, output_slice, use_reentrant=False)
            else:
                tokens = block(tokens, output_slice)
        return tokens

    def pool(self, tokens: Tensor) -> Tensor:
        """Return (batch, width): the normalized class token, or the mean of the normalized patch tokens.

        A subclass may drop patch tokens or prepend tokens, but must keep the first `num_prefix_tokens`.
        """
        if self.class_token is not None:
            tokens = tokens[:, :1]
        else:
            tokens = tokens[:, self.num_prefix_tokens :][:, -self.num_patches :]
            require(tokens.shape[1] > 0, "mean pooling got no patch tokens; keep at least one")
        return self.norm(tokens).mean(dim=1)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.embed(images)
        tokens = self.encode(tokens, self.blocks)
        return self.head(self.pool(tokens))

    def no_weight_decay(self) -> set[str]:
        return {"class_token", "positions", "registers"}
