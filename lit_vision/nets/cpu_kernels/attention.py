"""Unfused attention, which on a CPU is faster than torch's fused kernel with dropout or in bf16."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_vision.nets.cpu_kernels.layers import apply_dropout

MAX_UNFUSED_IMAGE_SIZE = 256  # for larger images, the attention matrices would use too much memory


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    """Compute `F.scaled_dot_product_attention`, unfused where that is faster."""
    is_fused_slow = value.is_cpu and (dropout_p > 0 or value.dtype == torch.bfloat16)
    if not is_fused_slow or attn_mask is not None or options:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask=attn_mask, dropout_p=dropout_p, **options
        )
    weights = (query @ key.mT).mul_(query.shape[-1] ** -0.5).softmax(dim=-1)
    return apply_dropout(weights, dropout_p) @ value


class FusedAttentionSwitch:
    """A forward pre-hook for a timm network, which turns `fused_attn` off under CPU autocast.

    The setting persists after the forward pass, so that gradient checkpointing recomputes the same graph.
    It is written only when the mode changes, so a caller can turn `fused_attn` off to extract attention maps.
    """

    def __init__(self, attention_layers: list[Any]) -> None:
        self.attention_layers = attention_layers
        self.use_fused = True

    def __call__(self, net: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not args:  # the images were passed by keyword
            return
        images = args[0]
        is_cpu_autocast = images.is_cpu and torch.is_autocast_enabled("cpu")
        use_fused = not is_cpu_autocast or max(images.shape[-2:]) > MAX_UNFUSED_IMAGE_SIZE
        if use_fused != self.use_fused:
            self.use_fused = use_fused
            for layer in self.attention_layers:
                layer.fused_attn = use_fused
