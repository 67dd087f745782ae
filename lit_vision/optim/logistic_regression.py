"""Logistic regression on fixed features, with the L2 penalty and temperature chosen by cross-validation."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_vision.data.multilabel import compute_strata

# Penalties relative to the summed loss, for features of unit norm. They are tried in this order.
L2_GRID = (1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001)
DEFAULT_L2 = 0.01  # if no samples can be held out
REGULARIZED_HEAD_L2 = 0.3
INVERSE_TEMPERATURES = 2 ** np.linspace(-2, 4, 49)  # they scale the logits' offset from the class prior
FOLD_COUNT = 5
MAX_VALIDATION_SAMPLES = 1000  # no more folds are fitted once this many samples have been held out
MAX_LOGIT_COUNT = 2**25  # samples times classes; a larger regression needs too much time and memory
CLASS_MEAN_LOGIT = 16  # the logit of a unit-norm feature vector that is parallel to the class mean


class Head(NamedTuple):
    weight: Tensor
    bias: Tensor


class HeldOutScores(NamedTuple):
    """The results for each held-out sample. Their order depends only on the labels and groups."""

    losses: Tensor  # after calibration
    is_wrong: Tensor  # for multi-label, whether any label is wrong


class CrossValidation(NamedTuple):
    l2_penalty: float
    inverse_temperature: float
    coefficients: Tensor  # those of the first fold
    scores: HeldOutScores


@torch.inference_mode(False)
def fit_logistic_regression(
    features: Tensor,
    labels: Tensor,
    sample_weights: Tensor,
    group_ids: np.ndarray,
    class_count: int,
    has_bias: bool = True,
) -> tuple[Head, Head]:
    """Return the best head, and a more regularized head that has low confidence on its training samples.

    Args:
        features: Shape (samples, features).
        labels: Class indices of shape (samples,), or multi-hot labels of shape (samples, class_count).
        sample_weights: The weight of each sample's loss.
        group_ids: Samples with the same ID are always in the same cross-validation fold.
        class_count: The number of classes.
        has_bias: If False, the returned biases are zero.
    """
    features, center, scale = _standardize(features, has_bias)
    # Autograd cannot use tensors that were created in inference mode.
    labels = labels.clone()
    sample_weights = sample_weights.clone()
    prior, prior_coefficients = _fit_prior(features, labels, sample_weights, class_count, has_bias)

    def build_head(coefficients: Tensor) -> Head:
        weight = coefficients[:, :-1] / scale
        return Head(weight, coefficients[:, -1] - weight @ center)

    if len(features) * class_count > MAX_LOGIT_COUNT:
        class_means = _fit_class_means(features, labels, prior_coefficients)
        return build_head(class_means), build_head(class_means)
    l2_penalty, inverse_temperature, initial_coefficients, _ = _cross_validate(
        features, labels, sample_weights, group_ids, prior, prior_coefficients
    )
    best = fit_coefficients(features, labels, sample_weights, l2_penalty, initial_coefficients, 200)
    regularized = fit_coefficients(
        features, labels, sample_weights, REGULARIZED_HEAD_L2, initial_coefficients, 50
    )
    return build_head(prior_coefficients.lerp(best, inverse_temperature)), build_head(regularized)


def cross_validate_features(features: Tensor, labels: Tensor, group_ids: np.ndarray) -> HeldOutScores:
    """Return the held-out scores of the best logistic regression. They are empty if there are no folds."""
    if labels.ndim == 1:
        classes, labels = labels.unique(return_inverse=True)
        class_count = len(classes)
    else:
        class_count = labels.shape[1]
    features, _, _ = _standardize(features, has_bias=True)
    sample_weights = features.new_ones(len(features))
    prior, prior_coefficients = _fit_prior(features, labels, sample_weights, class_count, has_bias=True)
    return _cross_validate(features, labels, sample_weights, group_ids, prior, prior_coefficients).scores


def _standardize(features: Tensor, has_bias: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return features for which L2_GRID suits any network, with a last column for the bias.

    The center and the scale that were removed are returned too.
    """
    center = features.mean(dim=0) * has_bias
    scale = (features - center).square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
    return F.pad((features - center) / scale, (0, 1), value=has_bias), center, scale


def _fit_prior(
    features: Tensor, labels: Tensor, sample_weights: Tensor, class_count: int, has_bias: bool
) -> tuple[Tensor, Tensor]:
    """Return the class frequencies, and the coefficients that predict them whatever the features are."""
    coefficients = features.new_zeros(class_count, features.shape[1])
    if labels.ndim == 1:
        class_weights = sample_weights.new_zeros(class_count).index_add(0, labels, sample_weights)
        prior = class_weights / sample_weights.sum()
        coefficients[:, -1] = has_bias * prior.clamp(min=1e-9).log()
    else:
        prior = sample_weights @ labels / sample_weights.sum()
        coefficients[:, -1] = has_bias * prior.logit(eps=1e-6)
    return prior, coefficients


def _fit_class_means(features: Tensor, labels: Tensor, prior_coefficients: Tensor) -> Tensor:
    """Return coefficients parallel to each class's mean features, in memory linear in the class count."""
    if labels.ndim == 1:
        sample_indices = torch.arange(len(labels))
        class_indices = labels
    else:
        sample_indices, class_indices = labels.nonzero().T
    class_sums = torch.zeros_like(prior_coefficients[:, :-1])
    class_sums.index_add_(0, class_indices, features[sample_indices, :-1])
    return torch.cat([CLASS_MEAN_LOGIT * F.normalize(class_sums), prior_coefficients[:, -1:]], dim=1)


def _cross_validate(
    features: Tensor,
    labels: Tensor,
    sample_weights: Tensor,
    group_ids: np.ndarray,
    prior: Tensor,
    prior_coefficients: Tensor,
) -> CrossValidation:
    """Return the result for the best L2 penalty, with the inverse temperature that calibrates it."""
    fold_indices = build_validation_folds(compute_strata(labels.cpu().numpy()), group_ids)
    folds = [torch.from_numpy(indices).to(labels.device) for indices in fold_indices]
    no_scores = HeldOutScores(torch.empty(0), torch.empty(0, dtype=torch.bool))
    best_result = CrossValidation(DEFAULT_L2, 1.0, prior_coefficients, no_scores)
    if not folds:  # for example, with one sample per class
        return best_result
    is_multilabel = labels.ndim == 2
    validation_indices = torch.cat(folds)
    targets = labels[validation_indices]
    if not is_multilabel:
        targets = F.one_hot(targets, len(prior))
    # Smoothing the targets keeps the logits finite for separable classes (Platt, 1999).
    targets = targets.to(prior).lerp(prior, 1 / (len(validation_indices) + 1))
    prior_logits = prior_coefficients[:, -1]

    best_loss = math.inf
    fold_coefficients = [prior_coefficients] * len(folds)
    for l2_penalty in L2_GRID:
        fold_logits = []
        for fold_index, fold in enumerate(folds):
            training_weights = sample_weights.index_fill(0, fold, 0)
            fold_coefficients[fold_index] = fit_coefficients(
                features, labels, training_weights, l2_penalty, fold_coefficients[fold_index], 30
            )
            fold_logits.append(features[fold] @ fold_coefficients[fold_index].T)
        logits = torch.cat(fold_logits)
        sample_losses = [
            _compute_sample_losses(prior_logits.lerp(logits, inverse_temperature), targets, is_multilabel)
            for inverse_temperature in INVERSE_TEMPERATURES
        ]
        loss, temperature_index = (torch.stack(sample_losses) @ sample_weights[validation_indices]).min(dim=0)
        if not loss < best_loss:  # also true for NaN
            break
        best_loss = float(loss)
        best_inverse_temperature = float(INVERSE_TEMPERATURES[int(temperature_index)])
        is_wrong = _find_errors(
            prior_logits.lerp(logits, best_inverse_temperature), labels[validation_indices]
        )
        scores = HeldOutScores(sample_losses[int(temperature_index)], is_wrong)
        best_result = CrossValidation(l2_penalty, best_inverse_temperature, fold_coefficients[0], scores)
    return best_result


def _find_errors(logits: Tensor, labels: Tensor) -> Tensor:
    if labels.ndim == 2:
        return ((logits > 0) != labels.bool()).any(dim=1)
    return logits.argmax(dim=1) != labels


def _compute_sample_losses(logits: Tensor, targets: Tensor, is_multilabel: bool) -> Tensor:
    if is_multilabel:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(dim=1)
    return F.cross_entropy(logits, targets, reduction="none")


def build_validation_folds(labels: np.ndarray, group_ids: np.ndarray) -> list[np.ndarray]:
    """Return the sample indices of each fold.

    Groups are sorted by class and assigned round-robin. A fold never holds out all samples of a class.
    """
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    fold_ids = labels[first_indices].argsort(kind="stable").argsort()[group_indices] % FOLD_COUNT
    folds: list[np.ndarray] = []
    for fold_id in range(FOLD_COUNT):
        indices = np.flatnonzero((fold_ids == fold_id) & np.isin(labels, labels[fold_ids != fold_id]))
        if len(indices) and sum(map(len, folds)) < MAX_VALIDATION_SAMPLES:
            folds.append(indices)
    return folds


@torch.enable_grad()
def fit_coefficients(
    features: Tensor,
    labels: Tensor,
    sample_weights: Tensor,
    l2_penalty: float,
    initial_coefficients: Tensor,
    max_iterations: int,
) -> Tensor:
    """Return the (classes, features) coefficients from L-BFGS. The last column, the bias, has no penalty."""
    coefficients = initial_coefficients.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [coefficients], max_iter=max_iterations, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        sample_losses = _compute_sample_losses(features @ coefficients.T, labels, labels.ndim == 2)
        data_loss = sample_losses @ sample_weights
        loss = (data_loss + l2_penalty / 2 * coefficients[:, :-1].square().sum()) / len(features)
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return coefficients.detach()
