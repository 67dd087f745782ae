"""A custom `nn.Module` as a classifier."""

from typing import Any

import torch
from torch import nn

from lit_vision.data.preprocess import Preprocess
from lit_vision.modules.classifier import Classifier
from lit_vision.support.errors import require
from lit_vision.support.hub import limit_hub_timeouts
from lit_vision.support.plugins import instantiate
from lit_vision.support.settings import Arguments, ImportPath


class NetClassifier(Classifier):
    """Any `nn.Module` that maps normalized images to logits."""

    def __init__(
        self,
        classes: list[str],
        preprocess: Preprocess | dict[str, Any],
        net: ImportPath,
        net_args: Arguments = None,
        **training_settings: Any,
    ) -> None:
        """Build the network, and check the shape of its output.

        Args:
            net: A class or function, such as my_net.MyNet, that may take num_classes and image_size.
            net_args: Keyword arguments for net.
        """
        super().__init__(classes, preprocess, **training_settings)
        image_size = self.preprocess.size
        if not isinstance(net, nn.Module):
            with limit_hub_timeouts():  # `net` may download pretrained weights
                net = instantiate("net", net, net_args, num_classes=len(classes), image_size=image_size)
        require(isinstance(net, nn.Module), f"net must return an nn.Module, not a {type(net).__name__}")
        self.net = net

        training_modes = {module: module.training for module in net.modules()}
        device = next(net.parameters(), torch.empty(0)).device
        with torch.no_grad():  # this also initializes any lazy layers
            logits = net.eval()(torch.zeros(2, 3, *self.preprocess.shape, device=device))
        for module, is_training in training_modes.items():
            module.training = is_training
        shape = tuple(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
        require(
            shape == (2, len(classes)),
            f"{self.describe()} must map 2 images to (2, {len(classes)}) logits, not {shape}; "
            "give it a num_classes parameter",
        )
