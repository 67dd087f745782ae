"""Faster CPU implementations of standard layers. On other devices, each one calls torch's implementation."""

from typing import Any

from torch import nn

from lit_vision.nets.cpu_kernels.attention import FusedAttentionSwitch, compute_attention
from lit_vision.nets.cpu_kernels.layers import FastDropout, OneDnnLinear, WinogradConv2d

__all__ = ["FastDropout", "WinogradConv2d", "apply_cpu_kernels"]


def apply_cpu_kernels(net: nn.Module) -> None:
    """Switch the layers of a ViT or a timm network to the CPU kernels, in place.

    The parameters, `state_dict` keys and random state are unchanged. Subclasses of torch's layers are
    skipped, as is any layer that is added to `net` later.
    """
    is_timm_net = hasattr(net, "pretrained_cfg")
    modules: list[Any] = list(net.modules())
    replacements: dict[nn.Module, nn.Module] = {}
    for module in modules:
        if type(module) is nn.Linear:
            replacements[module] = _convert_layer(module, OneDnnLinear)
        elif type(module) is nn.Dropout and not is_timm_net:  # timm networks keep torch's random masks
            replacements[module] = _convert_layer(module, FastDropout)
        elif hasattr(module, "attention_function"):
            module.attention_function = compute_attention
    for name, module in list(net.named_modules(remove_duplicate=False)):  # a shared layer has several names
        if module in replacements:
            net.set_submodule(name, replacements[module])
    if fused_layers := [module for module in modules if getattr(module, "fused_attn", False)]:
        net.register_forward_pre_hook(FusedAttentionSwitch(fused_layers))


def _convert_layer(layer: nn.Module, subclass: type[nn.Module]) -> nn.Module:
    """Return an instance of `subclass` that shares the parameters, hooks and attributes of `layer`."""
    converted_layer = subclass.__new__(subclass)  # `__init__` would draw new weights
    vars(converted_layer).update(vars(layer))
    return converted_layer
