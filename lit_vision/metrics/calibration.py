"""Temperature scaling (Guo et al., 2017): dividing the logits so that confidence matches accuracy."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

# The search grid, from 0.04 to 4. A short fine-tune on many classes leaves the logits very small.
TEMPERATURES = [2 ** (step / 3) for step in range(-14, 7)]
BIN_COUNT = 15
MAX_CHUNK_ELEMENTS = 2**18  # of the logits that one loss call takes, over several temperatures

SampleFunction = Callable[[Tensor, Tensor], Tensor]  # (logits, labels) -> one value per sample


class CalibrationLoss(Metric):
    """The mean loss at each of TEMPERATURES, accumulated without storing the logits.

    `compute` returns `loss` (at temperature 1), `calibrated_loss` (the minimum) and the sample `count`.
    """

    full_state_update = False
    loss_sums: Tensor
    margin_sum: Tensor
    sample_count: Tensor

    def __init__(self, compute_losses: SampleFunction, compute_margins: SampleFunction) -> None:
        super().__init__()
        self.compute_losses = compute_losses
        self.compute_margins = compute_margins
        self.add_state("loss_sums", torch.zeros(len(TEMPERATURES)), dist_reduce_fx="sum")
        self.add_state("margin_sum", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("sample_count", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        losses = self._compute_loss_grid(logits, labels)
        # Out-of-place addition promotes the sums to float64, even after `module.to(dtype)`. MPS lacks it.
        dtype = torch.float32 if logits.is_mps else torch.float64
        self.loss_sums = self.loss_sums + losses.sum(dim=1, dtype=dtype)
        self.margin_sum = self.margin_sum + self.compute_margins(logits, labels).sum(dtype=dtype)
        self.sample_count = self.sample_count + len(labels)

    def _compute_loss_grid(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return (temperatures, batch) losses. Several temperatures share a call, for fewer kernels."""
        losses = []
        chunk_size = max(1, MAX_CHUNK_ELEMENTS // logits.numel())
        for temperatures in _get_temperature_tensor(logits.device).split(chunk_size):
            scaled_logits = (logits / temperatures).flatten(0, 1)
            repeated_labels = labels.expand(len(temperatures), *labels.shape).flatten(0, 1)
            losses.append(self.compute_losses(scaled_logits, repeated_labels))
        return torch.cat(losses).view(len(TEMPERATURES), -1)

    def compute(self) -> dict[str, Tensor]:
        mean_losses = self.loss_sums.cpu() / self.sample_count.cpu()
        return {
            "loss": mean_losses[TEMPERATURES.index(1)],
            "calibrated_loss": mean_losses.min(),
            "count": self.sample_count,
        }

    def compute_temperature(self) -> float:
        """Return the best temperature for the samples of all ranks."""
        with self.sync_context(self.dist_sync_fn):
            sample_count = int(self.sample_count)
            mean_losses = self.loss_sums.cpu().double() / sample_count
            mean_margin = self.margin_sum.cpu().double() / sample_count
        return fit_temperature(mean_losses, mean_margin, sample_count)


@cache
def _get_temperature_tensor(device: torch.device) -> Tensor:
    """Return TEMPERATURES with shape (temperatures, 1, 1). It is cached, as a copy to a GPU synchronizes."""
    return torch.tensor(TEMPERATURES, dtype=torch.float32, device=device).view(-1, 1, 1)


def fit_temperature(mean_losses: Tensor, mean_margin: Tensor, sample_count: int) -> float:
    """Return the temperature that minimizes the loss on targets smoothed by 1 / (sample_count + 1).

    The smoothing (Platt, 1999) prevents a confidence of 1 when the samples are few or all correct.

    Args:
        mean_losses: The mean loss at each of TEMPERATURES.
        mean_margin: The mean of the target logit minus the mean logit.
        sample_count: The number of samples in those means.
    """
    smoothing = mean_margin.nan_to_num(0, 0, 0) / (sample_count + 1)
    losses = (mean_losses + smoothing / torch.tensor(TEMPERATURES)).numpy()
    if not np.isfinite(losses).all() or np.ptp(losses) < 1e-6:  # non-finite or constant logits
        return 1.0
    best_index = int(losses.argmin())
    if best_index in (0, len(losses) - 1):
        return TEMPERATURES[best_index]
    neighborhood = slice(best_index - 1, best_index + 2)
    quadratic, linear, _ = np.polyfit(np.log(TEMPERATURES[neighborhood]), losses[neighborhood], 2)
    return float(np.exp(-linear / (2 * quadratic)))


def compute_calibration_error(confidences: Tensor, is_correct: Tensor) -> float:
    """Return the expected calibration error over BIN_COUNT confidence bins of equal width."""
    bin_indices = (confidences * BIN_COUNT).long().clamp(max=BIN_COUNT - 1)
    bin_errors = bin_indices.bincount(weights=confidences.double() - is_correct.double())
    return float(bin_errors.abs().sum() / len(is_correct))
