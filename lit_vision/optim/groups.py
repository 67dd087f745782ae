"""Assigns a learning rate and a weight decay to each parameter."""

from typing import Any, NamedTuple

from torch import nn


class GroupKey(NamedTuple):
    lr: float
    weight_decay: float
    uses_muon: bool
    is_in_net: bool  # parameters that a subclass adds get their own groups, after those of the network


def build_parameter_groups(
    model: nn.Module,
    net: nn.Module,
    head: nn.Module,
    lr: float,
    weight_decay: float,
    lr_scales: dict[str, float],
    muon_lr: float | None = None,
    norm_bias_lr: float | None = None,
) -> list[dict[str, Any]]:
    """Group the trainable parameters of `model`.

    Only matrices and kernels decay, except those in `net.no_weight_decay()`.

    Args:
        lr_scales: A factor on the learning rate, by the name of a parameter of `net`.
        muon_lr: If set, the decaying weights of `net` use Muon at this rate, except those of `head`.
        norm_bias_lr: If set, the rate for the biases of batch norms.
    """
    no_decay_names: set[str] = getattr(net, "no_weight_decay", set)()
    head_parameters = set(head.parameters())
    net_names = {parameter: name for name, parameter in net.named_parameters()}
    norm_biases = {
        module.bias for module in net.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }
    other_parameters = [parameter for parameter in model.parameters() if parameter not in net_names]
    groups: dict[GroupKey, list[nn.Parameter]] = {}
    for parameter in [*net_names, *other_parameters]:
        if not parameter.requires_grad:
            continue
        name = net_names.get(parameter, "")
        has_decay = parameter.ndim > 1 and name not in no_decay_names
        uses_muon = bool(muon_lr and name) and has_decay and parameter not in head_parameters
        base_lr = lr
        if uses_muon and muon_lr:
            base_lr = muon_lr
        elif parameter in norm_biases and norm_bias_lr is not None:
            base_lr = norm_bias_lr
        group_lr = base_lr * lr_scales.get(name, 1.0)
        key = GroupKey(group_lr, weight_decay if has_decay else 0.0, uses_muon, bool(name))
        groups.setdefault(key, []).append(parameter)
    return [
        {"params": parameters, "lr": key.lr, "weight_decay": key.weight_decay, "muon": key.uses_muon}
        for key, parameters in groups.items()
    ]
