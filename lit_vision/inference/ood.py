"""Loads a checkpoint's out-of-distribution detector, and combines it with the model for export."""

from torch import Tensor, nn

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.metrics.ood import METADATA_KEY, OODDetector
from lit_vision.modules.classifier import Classifier
from lit_vision.nets.features import compute_logits_and_features
from lit_vision.support.errors import InputError

ONNX_OOD_OUTPUT_NAME = "ood_score"


class ScoredModel(nn.Module):
    """Returns the temperature-scaled logits and the out-of-distribution scores."""

    def __init__(self, model: Classifier, detector: OODDetector) -> None:
        super().__init__()
        self.model = model
        self.detector = detector

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = compute_logits_and_features(self.model, self.model.head, images)
        return logits / self.model.task.temperature, self.detector(logits, features)


def load_ood_detector(checkpoint: Checkpoint) -> OODDetector | None:
    summary = checkpoint.metadata.get(METADATA_KEY)
    return OODDetector(**summary) if summary else None


def require_ood_detector(detector: OODDetector | None, model_name: object) -> OODDetector:
    if detector is None:
        raise InputError(
            f"{model_name} has no feature summary, which out-of-distribution scores need. `fit` adds one to "
            "best.ckpt when a run with a validation split finishes. Pass that file, or start a short run "
            "from these weights with fit --init_from"
        )
    return detector
