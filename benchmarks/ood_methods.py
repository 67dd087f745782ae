"""Compares out-of-distribution scores on a finished run, with its test split as the real images.

python -m benchmarks.ood_methods RUN OOD_DIRECTORY [--split val]
"""

import argparse
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lit_vision.callbacks.feature_summary import interleave_classes
from lit_vision.config.build import build_data_and_classifier
from lit_vision.config.loading import parse_config
from lit_vision.inference.ood import require_ood_detector
from lit_vision.inference.predictor import Predictor
from lit_vision.metrics.ood import fit_ood_threshold
from lit_vision.metrics.ranking import compute_aurocs
from lit_vision.nets.features import compute_logits_and_features
from lit_vision.support.console import log_table

ScoreFunction = Callable[[Tensor, Tensor], Tensor]  # (logits, features) -> one score per image


def fit_mahalanobis(features: Tensor, labels: Tensor) -> ScoreFunction:
    """Return the distance to the nearest class mean. The shared covariance is shrunk, as samples are few."""
    classes, class_indices = labels.unique(return_inverse=True)
    means = torch.stack([features[labels == label].mean(dim=0) for label in classes])
    covariance = (features - means[class_indices]).T.cov()
    covariance += covariance.diagonal().mean() * torch.eye(len(covariance))
    whitening = torch.linalg.cholesky(covariance).inverse().T
    return lambda _, queries: torch.cdist(queries @ whitening, means @ whitening).amin(dim=1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("ood_directory", type=Path)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    arguments = parser.parse_args()
    config = parse_config("test", [f"--ckpt_path={arguments.run}", "--data.num_workers=0"])
    data, model = build_data_and_classifier(config, config.checkpoint)
    predictor = Predictor(model, "cpu", config.checkpoint)
    detector = require_ood_detector(predictor.ood_detector, predictor.name)

    def compute_outputs(batches: Iterable[Tensor]) -> list[Tensor]:
        outputs = [compute_logits_and_features(model, model.head, images) for images in batches]
        return [torch.cat(column) for column in zip(*outputs, strict=True)]

    def compute_split_outputs(indices: np.ndarray) -> list[Tensor]:
        return compute_outputs(images for images, _ in data.build_eval_loader(indices))

    train_indices = data.splits["train"]
    reference_indices = train_indices[interleave_classes(data.index.strata[train_indices])]
    reference_indices = reference_indices[: len(detector.references)]
    _, train_features = compute_split_outputs(reference_indices)
    val_outputs = compute_split_outputs(data.splits["val"])
    real_outputs = val_outputs if arguments.split == "val" else compute_split_outputs(data.splits["test"])
    ood_batches = predictor.iterate_batches(arguments.ood_directory, "Scoring")
    ood_outputs = compute_outputs(images for _, images in ood_batches)

    temperature = model.task.temperature
    methods: dict[str, ScoreFunction] = {
        "maximum softmax probability": lambda logits, _: -(logits / temperature).double().softmax(1).amax(1),
        "energy": lambda logits, _: -(logits / temperature).logsumexp(dim=1),
        "Mahalanobis": fit_mahalanobis(train_features, torch.as_tensor(data.index.strata[reference_indices])),
        "nearest neighbor": lambda _, features: -(F.normalize(features) @ detector.references.T).amax(dim=1),
        "ood_score": detector,
    }
    rows = []
    for name, compute_scores in methods.items():
        val_scores = compute_scores(*val_outputs)
        threshold = 0 if compute_scores is detector else fit_ood_threshold(val_scores, margin=0)
        real_scores = compute_scores(*real_outputs)
        ood_scores = compute_scores(*ood_outputs)
        scores = torch.cat([real_scores, ood_scores])
        is_ood = torch.arange(len(scores)) >= len(real_scores)
        rows.append(
            {
                "method": name,
                "AUROC": f"{compute_aurocs(is_ood[:, None], scores[:, None])[0]:.4f}",
                "OOD rejected": f"{(ood_scores > threshold).float().mean():.1%}",
                "real rejected": f"{(real_scores > threshold).float().mean():.1%}",
            }
        )
    log_table(rows)


if __name__ == "__main__":
    main()
