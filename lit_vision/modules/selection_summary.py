"""Describes the outcome of `--model.name auto`, for the console and the report."""

from lit_vision.modules.backbone_selection import Selection
from lit_vision.support.console import log_info, log_table, log_warning
from lit_vision.support.errors import pluralize


def build_score_table(selection: Selection | None) -> list[dict[str, str]]:
    """Return a row for each candidate, with its loss on each sample. A single named model gets no table."""
    if not selection or len(selection["scores"]) + len(selection["skipped"]) == 1:
        return []
    sample_counts = [score["sample_count"] for score in selection["scores"][selection["name"]]]
    rows = []
    for name, scores in selection["scores"].items():
        losses = {score["sample_count"]: f"{score['loss']:.3f}" for score in scores}
        rows.append(
            {"Candidate": name} | {f"{count} images": losses.get(count, "-") for count in sample_counts}
        )
    return rows


def get_selection_warnings(selection: Selection | None) -> list[str]:
    if not selection:
        return []
    candidates = pluralize(len(selection["scores"]), "available candidate")
    return [
        f"model.name auto chose among {candidates}, without {name}: {reason}"
        for name, reason in selection["skipped"].items()
    ]


def print_selection(selection: Selection) -> None:
    rows = build_score_table(selection)
    if not rows:
        return
    if selection["error_rate"] is None or len(rows) == 1:
        reason = "is the first available candidate; there was nothing to compare it with"
    else:
        reason = "has the lowest cross-validated loss in a linear probe on training images"
    log_info(f"{selection['name']} {reason}", topic="Backbone")
    log_table(rows)


def print_selection_with_warnings(selection: Selection) -> None:
    """Print both at once, for a caller that has no run summary to store the warnings in."""
    print_selection(selection)
    log_warning(*get_selection_warnings(selection))
