"""The names of the built-in metrics, and the metric that selects the best checkpoint."""

import math
from typing import Literal

from lit_vision.support.errors import format_list, format_suggestion, require

METRIC_MODES = {
    **dict.fromkeys(["acc", "top5_acc", "balanced_acc", "f1", "map", "exact_match"], "max"),
    **dict.fromkeys(["auroc", "average_precision"], "max"),
    **dict.fromkeys(["loss", "calibrated_loss"], "min"),
}


def get_metric_key(logged_name: str, split: str, is_classifier: bool = True) -> str:
    """Return the key in summary.json: "auc" for "val/auc" or "val_auc".

    A classifier reserves the built-in keys, so its "val_loss" becomes "own_loss".
    """
    if logged_name.startswith(f"{split}/"):
        return logged_name.removeprefix(f"{split}/")
    key = logged_name.removeprefix(f"{split}_")
    return f"own_{key}" if is_classifier and key in (*METRIC_MODES, "count") else key


class Monitor:
    def __init__(
        self, name: str, mode: Literal["min", "max"] | None = None, is_classifier: bool = True
    ) -> None:
        self.name = name
        self.key = get_metric_key(name, "val", is_classifier)
        self.mode = mode or METRIC_MODES.get(self.key)
        builtin_names = [f"val/{key}" for key in METRIC_MODES]
        require(
            not name.startswith(("test", "train/")),
            f"--monitor must be a validation metric, such as {format_list(builtin_names)}",
        )
        require(
            self.mode,
            f"--monitor {name} is not a built-in metric, so --monitor_mode must be min or max"
            f"{format_suggestion(name, builtin_names)}",
        )

    def get_sort_key(self, metrics: dict[str, float]) -> tuple[float, float]:
        """Return a key that is higher for better metrics. The loss breaks ties, common in small splits."""
        require(
            self.key in metrics,
            f"validation does not log --monitor {self.name}; it logs {format_list(metrics, 20) or 'nothing'}",
        )
        value = metrics[self.key] if self.mode == "max" else -metrics[self.key]
        return (-math.inf if math.isnan(value) else value), -metrics.get("loss", 0)

    def is_better(self, metrics: dict[str, float], best_metrics: dict[str, float] | None) -> bool:
        sort_key = self.get_sort_key(metrics)
        return best_metrics is None or sort_key > self.get_sort_key(best_metrics)
