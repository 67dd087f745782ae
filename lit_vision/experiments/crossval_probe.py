"""Cross-validation of a linear probe. The network is frozen, so all folds share one feature pass."""

import numpy as np
import torch
import torch.nn.functional as F

from lit_vision.callbacks.linear_probe import compute_sample_weights, extract_features, sample_stratified
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.data.splits.duplicates import get_split_group_ids
from lit_vision.metrics.results import Result
from lit_vision.modules.classifier import Classifier
from lit_vision.modules.evaluation import evaluate_model
from lit_vision.modules.timm import TimmClassifier
from lit_vision.optim.logistic_regression import fit_logistic_regression
from lit_vision.training.trainer import build_trainer


def is_probe_only(config: Config, model: Classifier) -> bool:
    """Return whether the run has no training steps. A subclass may compute its logits differently."""
    if config.run.target_recall:  # each fold needs a validation split for its threshold
        return False
    limits = config.settings["trainer"]
    return type(model) is TimmClassifier and 0 in (limits["max_epochs"], limits["max_steps"])


@torch.no_grad()
def evaluate_probe_folds(
    config: Config, data: ImageData, model: Classifier, fold_ids: np.ndarray
) -> list[Result]:
    """Return each fold's result. No checkpoint is selected, so its probe is fitted on all other folds."""
    assert model.probe
    trainer_arguments = config.get_arguments("trainer") | {"devices": 1, "num_nodes": 1, "strategy": "auto"}
    model.trainer = build_trainer(trainer_arguments, cpu_bf16=config.run.cpu_bf16)
    device = model.trainer.strategy.root_device
    indices = data.splits.non_test_indices
    loader = data.build_eval_loader(indices)
    with model.trainer.precision_plugin.forward_context():
        features, labels = extract_features(model.to(device), model.probe.layer_names, loader, len(indices))
    group_ids = get_split_group_ids(data.index)[indices]
    strata = data.index.strata[indices]

    is_balanced = data.balance or model.balances_classes

    results = []
    for fold in range(fold_ids.max() + 1):
        is_held_out = fold_ids[indices] == fold
        other_rows = np.flatnonzero(~is_held_out)
        fit_rows = other_rows[sample_stratified(strata[other_rows], model.probe.max_images)]
        sample_weights = compute_sample_weights(strata[fit_rows], strata[other_rows], is_balanced)
        layer_logits = []
        for layer_name, layer_features in features.items():
            head, _ = fit_logistic_regression(
                layer_features[fit_rows].to(device),
                labels[fit_rows].to(device),
                sample_weights.to(device),
                group_ids[fit_rows],
                len(model.classes),
                model.net.get_submodule(layer_name).bias is not None,
            )
            layer_logits.append(F.linear(layer_features[is_held_out].to(device), *head).cpu())
        batch = (torch.stack(layer_logits).mean(dim=0), labels[is_held_out])
        results.append(evaluate_model(torch.nn.Identity(), model.task, [batch]))
    return results
