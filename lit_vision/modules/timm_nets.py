"""Lookup, construction and inspection of timm networks, with the validation that timm omits."""

import re
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import PretrainedCfg
from torch import nn

from lit_vision.support.errors import InputError, format_suggestion, require
from lit_vision.support.hub import build_hub_error, limit_hub_timeouts
from lit_vision.support.image_size import Size, format_size, normalize_size, require_whole_patches, to_shape

# Matches the prefix that the parameter names of one block share.
BLOCK_PREFIX_PATTERN = re.compile(r"(?:\w+\.)*?(?:blocks|layer\d|(?:dense_)?stages\.\d+(?=\.\d))\.\d+\.")


def resolve_model_name(name: str) -> tuple[str, PretrainedCfg]:
    """Return the canonical name, including the tag that selects the weights, and its pretrained config."""
    name = name.removeprefix("hf-hub:").removeprefix("timm/")
    name = timm.models.get_deprecated_models().get(name) or name
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        hint = format_suggestion(architecture, timm.list_models())
        if Path(name, "config.json").is_file():
            hint = f"; to load that directory, use --model.name local-dir:{name}"
        raise InputError(f"timm has no model {name!r}{hint}")
    try:
        pretrained_config = timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tagged_names = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise InputError(f"{architecture} has no weights {tag!r}; it has {tagged_names}") from error
    if pretrained_config.tag:
        return f"{architecture}.{pretrained_config.tag}", pretrained_config
    return architecture, pretrained_config


def create_network(name: str, pretrained: bool, image_size: Size, drop_path: float, **arguments: Any) -> Any:
    """Build a timm classifier in training mode, and check that it accepts RGB images of `image_size`."""
    _, pretrained_config = resolve_model_name(name)
    require(
        pretrained_config.has_weights or not pretrained,
        f"{name} has no pretrained weights; add --model.pretrained false",
    )
    require(
        arguments.get("in_chans") in (None, 3),
        f"model.timm_args.in_chans is {arguments.get('in_chans')}, but the input is always RGB "
        "(grayscale images are converted to 3 channels); remove in_chans",
    )
    if pretrained_config.fixed_input_size:  # set at construction: resizing a Swin later changes its windows
        arguments["img_size"] = image_size
    try:
        with warnings.catch_warnings():
            # timm triggers these torch warnings when it resizes a Swin's position biases.
            warnings.filterwarnings("ignore", "torch.searchsorted|Using a non-tuple sequence")
            net = _create_with_drop_path(name, drop_path, pretrained=pretrained, **arguments)
    except (TypeError, AssertionError, ValueError, RuntimeError) as error:
        raise InputError(f"timm cannot build {name} with {arguments}: {error}") from error
    except Exception as error:  # hub, transport and OS errors share no other base class
        copy_hint = "the file to this machine and pass it as --model.weights"
        raise build_hub_error(f"the weights of {name}", error, copy_hint) from error
    require(hasattr(net, "get_classifier"), f"{name} is an encoder with no head; choose a classifier")
    default_size = normalize_size(pretrained_config.input_size[1:])
    if image_size != default_size:
        _validate_image_size(net, name, image_size, default_size)
    return net.train()


@limit_hub_timeouts()
def _create_with_drop_path(name: str, drop_path: float, **arguments: Any) -> Any:
    """Pass `drop_path` even if it is 0, because some defaults, such as Swin's, are not 0."""
    drop_path_arguments: dict[str, Any] = {"drop_path_rate": drop_path, **arguments}
    try:
        return timm.create_model(name, **drop_path_arguments)
    except TypeError:  # some models have no drop_path_rate parameter
        if drop_path:
            raise
        return timm.create_model(name, **arguments)


def _validate_image_size(net: Any, name: str, image_size: Size, default_size: Size) -> None:
    patch_embed = getattr(net, "patch_embed", None)
    if isinstance(patch_embed, timm.layers.PatchEmbed):  # it would silently drop an incomplete patch
        require_whole_patches(image_size, patch_embed.patch_size)
    try:
        with torch.no_grad():
            net.eval()(torch.zeros(1, 3, *to_shape(image_size)))
    except (AssertionError, RuntimeError) as error:
        raise InputError(
            f"{name} cannot take images of {format_size(image_size)} px "
            f"({str(error) or type(error).__name__}); its default is --data.image_size {default_size}"
        ) from error


def shrink_stem(net: Any) -> None:
    """Replace a ResNet's stem, which downsamples by 4, with a 3x3 convolution of stride 1."""
    require(
        isinstance(net, timm.models.ResNet) and isinstance(net.conv1, nn.Conv2d),
        "model.small_stem is for ResNets with one 7x7 convolution as their stem, such as resnet18",
    )
    net.conv1 = nn.Conv2d(3, net.conv1.out_channels, kernel_size=3, padding=1, bias=False)
    net.maxpool = nn.Identity()


def find_output_layers(net: Any) -> dict[str, nn.Linear | nn.Conv2d]:
    """Return, by name, the layers that output one logit per class. A distilled network averages two."""
    classifier_names = net.pretrained_cfg.get("classifier") or ()
    if isinstance(classifier_names, str):
        classifier_names = (classifier_names,)
    candidates = [module for name, module in net.named_modules() if name in classifier_names]
    heads = net.get_classifier()
    for head in heads if isinstance(heads, tuple) else [heads]:
        head_layers = [module for module in head.modules() if isinstance(module, nn.Linear | nn.Conv2d)]
        candidates += head_layers[-1:]
    return {
        name: module
        for name, module in net.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d)
        and module in candidates
        and len(module.weight) == net.num_classes
    }


def compute_layer_indices(net: Any, by_stage: bool = False) -> dict[str, int]:
    """Map each parameter name to its layer index: 0 for the stem, then the blocks, and the head last.

    timm groups some networks by stage. Unless `by_stage` is set, those groups are split into blocks.
    """
    require(
        hasattr(net, "group_matcher"),
        "this timm model has no group_matcher, which layer_decay, train_blocks and lora_rank require",
    )
    group_indices = timm.models.group_parameters(net, net.group_matcher(coarse=False), reverse=True)
    layer_keys: dict[str, tuple[int, int]] = {}
    block_prefixes_by_group: dict[int, set[str]] = defaultdict(set)
    for name, _ in net.named_parameters():
        block_prefixes = block_prefixes_by_group[group_indices[name]]
        if not by_stage and (match := BLOCK_PREFIX_PATTERN.match(name)):
            block_prefixes.add(match[0])
        # Parameters that precede a stage's blocks belong to its first block.
        layer_keys[name] = (group_indices[name], max(1, len(block_prefixes)))
    layer_indices = {key: index for index, key in enumerate(sorted(set(layer_keys.values())))}
    return {name: layer_indices[key] for name, key in layer_keys.items()}
