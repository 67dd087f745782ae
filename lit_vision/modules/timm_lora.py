"""The parameters of a timm network that LoRA trains."""

import re
from itertools import takewhile

# timm's names for a norm after the last block: norm, norm4, norm_pre, norm.0, stages.3.norm, final_conv.bn.
FINAL_NORM_PATTERN = re.compile(r"(?:(?:stages\.\d+\.)?norm\w*(?:\.\d+)?|final_conv\.bn)\.\w+")


def find_final_norm_parameters(depths: dict[str, int]) -> set[str]:
    """Return the names of the final norm's parameters, where timm groups them with the last block.

    `depths` maps parameter names, in registration order, to their distance from the head, which has depth 0.
    The order matters because `norm_pre` is the final norm in ConvNeXt, but precedes the blocks in ViT.
    """
    backbone_names = [name for name, depth in depths.items() if depth > 0]
    return set(takewhile(FINAL_NORM_PATTERN.fullmatch, reversed(backbone_names)))
