"""Upgrades the summary.json of a format 1 run as it is read. The file itself is not changed."""

from collections.abc import Mapping
from typing import Any

FORMAT_1_TRAIN_SAMPLE = 1000  # the maximum number of images behind its training accuracy


def migrate_summary(
    summary: dict[str, Any], evidence: Mapping[str, Any] | None, metric_rows: Mapping[int, Mapping[str, Any]]
) -> None:
    """Add the keys that format 1 lacked, from evidence.json and from the rows of metrics.csv by step."""
    summary.setdefault("train_sample", FORMAT_1_TRAIN_SAMPLE)
    if "warnings" in summary:
        return
    leak_counts = (evidence or {}).get("leaks", {})
    summary["warnings"] = [
        f"{count:,} {split} images are also in an earlier split" for split, count in leak_counts.items()
    ]
    summary["last_val"] = dict(summary["val"])
    for _, row in sorted(metric_rows.items()):
        for name in summary["val"]:
            if value := row.get(f"val/{name}"):
                summary["last_val"][name] = float(value)
