"""`--model.name auto`: builds the candidate backbones, and selects one by linear probes."""

import copy
import math
from dataclasses import asdict, replace
from functools import partial
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor

from lit_vision.callbacks.linear_probe import extract_features
from lit_vision.data.datamodule import ImageData
from lit_vision.data.dataset import BatchDataset
from lit_vision.data.sampler import BatchIndices
from lit_vision.data.splits.duplicates import get_split_group_ids
from lit_vision.modules import timm_nets, timm_weights
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.probe_race import order_samples, race_probes
from lit_vision.modules.restorable import build_data_arguments
from lit_vision.support.console import log_info
from lit_vision.support.errors import InputError, pluralize

AUTO = "auto"
DEFAULT_CANDIDATES = [
    "vit_small_patch14_reg4_dinov2.lvd142m",  # a self-supervised ViT; Apache 2.0
    "vit_small_patch16_224.augreg_in21k",  # a supervised ViT; Apache 2.0
    "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k",  # a hierarchical transformer; MIT
    "efficientnet_b0.ra_in1k",  # a small CNN; Apache 2.0
]
MAX_DEFAULT_SIZE = 224  # without data.image_size, DINOv2 would run at the 518 px of its weights


class Selection(TypedDict):
    """The outcome of probing one or more networks, in the form that summary.json stores."""

    name: str  # of the best network
    image_size: Any  # its `Preprocess.size`
    error_rate: float | None  # of its probe on the largest sample; None without a probe or held-out images
    scores: dict[str, list[dict[str, float]]]  # each network's `ProbeScore` on every sample that it reached
    skipped: dict[str, str]  # the reason why a candidate could not be built, by name


def build_candidates(
    model_class: type[Classifier], data: ImageData, settings: dict[str, Any]
) -> tuple[dict[str, Classifier], dict[str, str]]:
    """Return the candidates that can be built with `settings`, and the reason for each that cannot."""
    models = {}
    errors = {}
    names = settings.get("candidates") or DEFAULT_CANDIDATES
    has_weights = settings.get("pretrained", True) or settings.get("weights")
    for name in names if has_weights else names[:1]:  # a probe cannot rank random networks
        try:
            models[name] = _build_candidate(model_class, data, settings | {"name": name})
        except InputError as error:  # for example, its weights are not cached and the hub is unreachable
            errors[name] = error
    if not models:
        raise next(iter(errors.values()))
    return models, {name: str(error).partition("\n")[0] for name, error in errors.items()}


def _build_candidate(model_class: type[Classifier], data: ImageData, settings: dict[str, Any]) -> Classifier:
    pretrained = model_class.get_pretrained_preprocess(settings)
    if pretrained and isinstance(pretrained.size, int):
        pretrained = replace(pretrained, size=min(pretrained.size, MAX_DEFAULT_SIZE))
    preprocess = data.resolve_preprocess(pretrained)
    preprocess = replace(preprocess, size=round_image_size(preprocess.size, settings))
    return model_class(**build_data_arguments(data.classes, preprocess, data.index.multi_label), **settings)


def round_image_size(size: Any, settings: dict[str, Any]) -> Any:
    """Round `size`, or a height and width, up to a multiple of the total stride of the network."""
    source = timm_weights.resolve_model_source(settings["name"], timm_args=settings.get("timm_args"))
    default_size = timm_nets.resolve_model_name(source["name"])[1].input_size[-1]
    arguments = source.get("timm_args", settings.get("timm_args")) or {}
    with torch.device("meta"):
        net = timm_nets.create_network(source["name"], False, default_size, 0, **arguments)
    stride = net.feature_info[-1]["reduction"] if hasattr(net, "feature_info") else 1
    if isinstance(size, int):
        return stride * math.ceil(size / stride)
    return [stride * math.ceil(length / stride) for length in size]


def select_backbone(
    models: dict[str, Classifier], skipped: dict[str, str], data: ImageData, device: torch.device
) -> Selection:
    """Probe `models` on samples of the training split. The result does not depend on the run's seed."""
    first_name, first_model = next(iter(models.items()))
    if len(models) == 1 and not (first_model.probe and first_model.probe.is_pending):
        size = first_model.preprocess.size
        return Selection(
            name=first_name, image_size=size, error_rate=None, scores={first_name: []}, skipped=skipped
        )
    log_info(f"{pluralize(len(models), 'network')}, on a sample of the training images", topic="Probing")
    data = copy.copy(data)  # a teacher's lineage changes the splits
    data.set_input_spec(first_model.get_input_spec(training=True))
    train_indices = data.splits["train"]
    group_ids = get_split_group_ids(data.index)[train_indices]
    order = order_samples(data.index.strata[train_indices], group_ids)
    feature_functions = {
        name: partial(_extract_sample_features, model.to(device), data) for name, model in models.items()
    }
    best_name, scores = race_probes(feature_functions, train_indices[order], group_ids[order])
    return Selection(
        name=best_name,
        image_size=models[best_name].preprocess.size,
        error_rate=scores[best_name][-1].error_rate if scores[best_name] else None,
        scores={name: [asdict(score) for score in scores[name]] for name in models},
        skipped=skipped,
    )


def _extract_sample_features(
    model: Classifier, data: ImageData, indices: np.ndarray
) -> tuple[Tensor, Tensor]:
    """Decode only these samples, since the DataModule would cache all images at each candidate's size."""
    dataset = BatchDataset(data.index, model.classes, model.preprocess).with_threads(torch.get_num_threads())
    batch_indices = np.array_split(indices, math.ceil(len(indices) / data.batch_size))
    batches = (dataset[BatchIndices(batch)] for batch in batch_indices)
    layer_names = model.probe.layer_names if model.probe else list(timm_nets.find_output_layers(model.net))
    features, labels = extract_features(model, layer_names, batches, len(indices))
    return torch.cat(list(features.values()), dim=1), labels
