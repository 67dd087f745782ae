"""The display names of metrics, and their formatting for the console."""

from collections.abc import Mapping

PERCENTAGE_TITLES = {
    "acc": "accuracy",
    "top5_acc": "top-5",
    "balanced_acc": "balanced",
    "map": "mAP",
    "f1": "macro F1",
    "exact_match": "exact match",
}
RANKING_TITLES = {"auroc": "AUROC", "average_precision": "average precision"}
METRIC_HEADINGS = {
    "acc": "Accuracy",
    "balanced_acc": "Balanced accuracy",
    "map": "mAP",
    "exact_match": "Exact match",
}


def format_metrics(metrics: Mapping[str, float]) -> str:
    """List the built-in metrics first, then any others, the loss and the sample count."""
    # Without a `count` they come from an arbitrary LightningModule, whose `acc` may have any scale.
    titles, ranking_titles = (PERCENTAGE_TITLES, RANKING_TITLES) if "count" in metrics else ({}, {})
    parts = [f"{title} {metrics[name]:.2%}" for name, title in titles.items() if name in metrics]
    parts += [f"{title} {metrics[name]:.4f}" for name, title in ranking_titles.items() if name in metrics]
    builtin_names = {*titles, *ranking_titles, "loss", "calibrated_loss", "count"}
    parts += [f"{name} {value:.4g}" for name, value in metrics.items() if name not in builtin_names]
    if "loss" in metrics:
        parts.append(f"loss {metrics['loss']:.4f}")
    text = ", ".join(parts) or "no metrics"
    return f"{text} ({metrics['count']:,.0f} images)" if "count" in metrics else text
