"""Evaluation in bf16 with the predictions of fp32, by recomputing only the low-margin samples."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lit_vision.support.precision import full_precision

WARMUP_SAMPLES = 16  # computed in both precisions, to estimate the rounding error
MARGIN_SIGMAS = 8  # a margin is low if it is within this multiple of the RMS rounding error


class LowMarginRecompute:
    """The state of one pass over a split. It measures the rounding error, which depends on the network."""

    def __init__(self) -> None:
        self.recomputed_count = 0
        self.squared_error_sum = 0.0  # of the margin between the two largest logits

    def compute_logits(self, model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor) -> Tensor:
        logits = model(images).to(torch.float32, copy=True)
        margins = _compute_margins(logits, labels).nan_to_num(0)
        margins[: max(0, WARMUP_SAMPLES - self.recomputed_count)] = 0
        # A recomputation can raise the error estimate, which then selects more samples.
        while (is_low := margins <= MARGIN_SIGMAS * self._compute_rms_error()).any():
            with full_precision(images.device):
                fp32_logits = model(images[is_low])
            top_indices = fp32_logits.topk(min(2, fp32_logits.shape[1])).indices
            errors = (logits[is_low] - fp32_logits).gather(1, top_indices)
            self.squared_error_sum += float(errors.diff().square().sum().nan_to_num(math.inf))
            self.recomputed_count += len(fp32_logits)
            logits[is_low] = fp32_logits
            margins[is_low] = torch.nan
        return logits

    def _compute_rms_error(self) -> float:
        return math.sqrt(self.squared_error_sum / max(1, self.recomputed_count))


def _compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the smallest logit change that alters each sample's prediction or its top-5 correctness."""
    top_logits = F.pad(logits, (0, 5), value=-torch.inf).topk(6).values
    label_logits = logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    top1_margins = top_logits[:, 0] - top_logits[:, 1]
    top5_margins = torch.maximum(label_logits - top_logits[:, 5], top_logits[:, 4] - label_logits)
    return torch.minimum(top1_margins, top5_margins)
