"""Compares networks by the cross-validated loss of a linear probe, on growing samples of training images."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_vision.data.sampler import count_predecessors
from lit_vision.optim.logistic_regression import HeldOutScores, cross_validate_features
from lit_vision.support.precision import full_precision

SAMPLE_SIZES = (64, 128, 256)  # each sample contains the previous one
MIN_CLASS_SAMPLES = 4  # with many classes, a sample has only some of them, so that each can be learned
# Held-out losses share training images, so their standard error is too low, and the best of several networks
# is partly best by chance. At 2, about a quarter of equally good networks would be eliminated.
ELIMINATION_STANDARD_ERRORS = 3

FeatureFunction = Callable[[np.ndarray], tuple[Tensor, Tensor]]  # sample indices -> features and labels


@dataclass(frozen=True)
class ProbeScore:
    """One network's cross-validated result on one sample."""

    sample_count: int
    loss: float
    error_rate: float


def order_samples(strata: np.ndarray, group_ids: np.ndarray) -> np.ndarray:
    """Return positions in a fixed random order, in which every prefix is a useful sample.

    The classes take turns to add `MIN_CLASS_SAMPLES` samples, from as many groups as possible.
    """
    generator = np.random.default_rng(0)
    order = generator.permutation(len(strata))
    order = order[np.argsort(count_predecessors(group_ids[order]), kind="stable")]
    ordered_strata = strata[order]
    class_sizes = np.bincount(strata)
    class_ranks = generator.permutation(len(class_sizes))
    turns = count_predecessors(ordered_strata) // MIN_CLASS_SAMPLES
    is_singleton = class_sizes[ordered_strata] == 1  # it cannot be both trained on and held out
    return order[np.lexsort((class_ranks[ordered_strata], turns, is_singleton))]


def race_probes(
    feature_functions: Mapping[str, FeatureFunction], indices: np.ndarray, group_ids: np.ndarray
) -> tuple[str, dict[str, list[ProbeScore]]]:
    """Return the best network's name, and each network's score on every sample that it reached.

    After each sample, the networks whose loss is significantly above the lowest are eliminated. If no image
    can be held out, there are no scores and the first network is returned.

    Args:
        indices: The training samples, ordered by `order_samples`.
        group_ids: The split group of each of `indices`.
    """
    remaining_names = list(feature_functions)
    best_name = remaining_names[0]
    scores: dict[str, list[ProbeScore]] = {name: [] for name in remaining_names}
    batches: dict[str, list[tuple[Tensor, Tensor]]] = {name: [] for name in remaining_names}
    start = 0
    for stop in sorted({min(size, len(indices)) for size in SAMPLE_SIZES}):
        results: dict[str, HeldOutScores] = {}
        for name in remaining_names:
            batches[name].append(feature_functions[name](indices[start:stop]))
            features, labels = map(torch.cat, zip(*batches[name], strict=True))
            with full_precision(features.device):  # only the networks may run under autocast
                result = cross_validate_features(features, labels, group_ids[:stop])
            if len(result.losses):
                results[name] = result
                error_rate = float(result.is_wrong.float().mean())
                scores[name].append(ProbeScore(stop, float(result.losses.mean()), error_rate))
        start = stop
        if results:
            best_name = min(results, key=lambda name: scores[name][-1].loss)
            best_losses = results[best_name].losses
            remaining_names = [name for name in results if not _is_worse(results[name].losses, best_losses)]
    return best_name, scores


def _is_worse(losses: Tensor, best_losses: Tensor) -> bool:
    """Return whether the mean of the paired differences exceeds `ELIMINATION_STANDARD_ERRORS`."""
    differences = losses - best_losses
    standard_error = differences.std(correction=0) / len(differences) ** 0.5
    return bool(differences.mean() > ELIMINATION_STANDARD_ERRORS * standard_error)
