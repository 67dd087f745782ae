"""The hand-written ViT as a classifier. Its attention, MLP, norm or entire block can be replaced."""

from functools import partial
from typing import Any, Literal

from torch import Tensor, nn

from lit_vision.data.preprocess import Preprocess
from lit_vision.modules.classifier import Classifier
from lit_vision.nets.cpu_kernels import apply_cpu_kernels
from lit_vision.nets.vit import ViT
from lit_vision.support.errors import InputError, require
from lit_vision.support.image_size import Size
from lit_vision.support.plugins import instantiate
from lit_vision.support.settings import Arguments, ImportPath, RuntimeOnly, Training


class ViTClassifier(Classifier):
    """A Vision Transformer, trained from scratch."""

    net: ViT

    def __init__(
        self,
        classes: list[str],
        preprocess: Preprocess | dict[str, Any],
        *,
        patch_size: int = 4,
        width: int = 256,
        depth: int = 6,
        heads: int = 8,
        mlp_ratio: float = 4.0,
        dropout: Training[float] = 0.0,
        drop_path: Training[float] = 0.0,
        layer_scale: float | None = None,
        pool: Literal["class", "mean"] = "class",
        registers: int = 0,
        stem: Literal["patch", "conv", "whitening"] = "patch",
        rotary: bool = False,
        zero_init: Training[bool] = False,
        grad_checkpointing: RuntimeOnly[bool] = False,
        attention: ImportPath = None,
        attention_args: Arguments = None,
        mlp: ImportPath = None,
        mlp_args: Arguments = None,
        norm: ImportPath = None,
        norm_args: Arguments = None,
        block: ImportPath = None,
        block_args: Arguments = None,
        **training_settings: Any,
    ) -> None:
        """Build the network. Custom modules are inserted last, so they keep their own initialization.

        Args:
            patch_size: The height and width, in pixels, of the patch that becomes one token.
            width: The embedding dimension.
            depth: The number of transformer blocks.
            heads: The number of attention heads in each block.
            mlp_ratio: The hidden dimension of each MLP, as a multiple of width.
            dropout: The dropout probability on the embedded tokens, on attention and in the MLPs.
            drop_path: The stochastic depth probability of the last block; it is lower for earlier blocks.
            layer_scale: The initial value of a learned scale on each residual branch; null disables it.
            pool: The input of the head: the class token, or the mean of the patch tokens.
            registers: The number of learned register tokens (Darcet et al., 2024).
            stem: The patch embedding: linear, convolutional, or the fast CNN's whitening layers.
            rotary: Add rotary position embeddings to attention.
            zero_init: Initialize the output layer of each residual branch, and the head, to zero.
            grad_checkpointing: Save memory by recomputing each block in the backward pass.
            attention: A custom attention, such as my_file.MyAttention; it may take width, heads, dropout.
            attention_args: Keyword arguments for attention.
            mlp: A custom MLP that may take width, hidden, dropout and grid.
            mlp_args: Keyword arguments for mlp.
            norm: Another norm, such as torch.nn.RMSNorm, that takes the width as its first argument.
            norm_args: Keyword arguments for norm.
            block: A custom block that may take width, heads, hidden, dropout and drop_path.
            block_args: Keyword arguments for block.
        """
        super().__init__(classes, preprocess, **training_settings)
        require(not (rotary and attention), "rotary needs the built-in attention; add --model.rotary false")
        require(
            not (block and (attention or mlp or rotary or layer_scale)),
            "a custom block replaces attention, mlp, rotary and layer_scale; remove those settings",
        )
        self.net = ViT(
            num_classes=len(classes),
            image_size=self.preprocess.size,
            patch_size=patch_size,
            width=width,
            depth=depth,
            heads=heads,
            mlp_ratio=mlp_ratio,
            dropout=dropout,
            drop_path=drop_path,
            layer_scale=layer_scale,
            pool=pool,
            registers=registers,
            stem=stem,
            rotary=rotary,
            zero_init=zero_init,
            grad_checkpointing=grad_checkpointing,
        )
        apply_cpu_kernels(self.net)

        grid = self.net.grid
        hidden = int(width * mlp_ratio)
        # `instantiate` takes the setting's name, for errors, and passes only the keywords that fit.
        build_custom = partial(instantiate, width=width, dropout=dropout)
        build_norm = partial(instantiate, "norm", norm, norm_args, width)
        for index, builtin_block in enumerate(list[Any](self.net.blocks)):
            if attention:
                custom_attention = build_custom("attention", attention, attention_args, heads=heads)
                builtin_block.attention = CustomModuleWrapper(custom_attention, grid)
            if mlp:
                builtin_block.mlp = build_custom("mlp", mlp, mlp_args, hidden=hidden, grid=grid)
            if norm:
                builtin_block.attention_norm = build_norm()
                builtin_block.mlp_norm = build_norm()
                self.net.norm = build_norm()
            if block:
                block_drop_path = builtin_block.add_mlp.drop_path
                custom_block = build_custom(
                    "block", block, block_args, heads=heads, hidden=hidden, drop_path=block_drop_path
                )
                self.net.blocks[index] = CustomModuleWrapper(custom_block, grid)


class CustomModuleWrapper(nn.Module):
    """Calls a custom attention or block as `inner(tokens, grid)`, and slices its output."""

    def __init__(self, inner: nn.Module, grid: Size) -> None:
        super().__init__()
        self.inner = inner
        self.grid = grid

    def forward(self, tokens: Tensor, output_slice: slice) -> Tensor:
        output = self.inner(tokens, self.grid)
        if output.shape != tokens.shape:  # it might broadcast silently
            raise InputError(
                f"{type(self.inner).__name__} must return the shape of its input, {tuple(tokens.shape)}, "
                f"not {tuple(output.shape)}"
            )
        return output[:, output_slice]
