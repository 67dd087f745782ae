"""`audit`: describe a dataset and its problems, without modifying it."""

import json
from pathlib import Path
from typing import Any

from lit_vision.data.datamodule import ImageData
from lit_vision.data.factory import resolve_source_path
from lit_vision.data.summary import print_dataset_summary
from lit_vision.reporting.audit import audit_dataset
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import format_list, pluralize
from lit_vision.support.outputs import OutputWriter

GROUP_FINDINGS = {  # the topic and the description of each finding that is a list of image groups
    "exact_duplicates": ("Duplicates", "of identical files"),
    "near_duplicates": ("Similar", "of near-duplicates: one image, resized or re-encoded"),
    "leaks": ("Leaks", "of duplicates in more than one split"),
    "label_conflicts": ("Conflicts", "of duplicates with different labels"),
}


def audit(
    source: str,
    output: Path = Path("audit.json"),
    overwrite: bool = False,
    data_options: dict[str, Any] | None = None,
) -> None:
    """Check a dataset before training on it. The data is not modified.

    Args:
        source: A dataset name or a path, as for data.source.
        output: The JSON file to write, which lists every finding.
        overwrite: Replace an output file that was edited or that this command did not write.
    """
    with OutputWriter("audit", overwrite, [source]).open_file(output) as file:
        splits = ImageData(source, skip_unreadable=True, **data_options or {}).splits
        print_dataset_summary(splits)
        findings = {"source": resolve_source_path(source), **audit_dataset(splits)}
        file.write(json.dumps(findings, indent=2).encode() + b"\n")
    _print_findings(findings)
    log_warning(*(warning for warning in findings["warnings"] if warning not in splits.index.warnings))
    log_info(str(output), topic="Written")


def _print_findings(findings: dict[str, Any]) -> None:
    log_info(format_list(f"{count:,} {split}" for split, count in findings["splits"].items()), topic="Images")
    if untrained_classes := [name for name, counts in findings["classes"].items() if not counts["train"]]:
        log_warning(f"no training images of {format_list(untrained_classes)}")
    sizes = [f"{name} {width} x {height}" for name, (width, height) in findings["sizes"].items()]
    log_info(format_list(sizes), topic="Sizes")
    log_info(f"{len(findings['unreadable']):,}", topic="Unreadable")
    for key, (topic, description) in GROUP_FINDINGS.items():
        groups = findings[key]
        log_info(f"{pluralize(len(groups), 'group')} {description}" if groups else "none", topic=topic)
        for group in groups[:3]:
            images = [f"{image['path']} ({image['split']}, {image['label']})" for image in group]
            log_info(format_list(images, 3), topic=" ")
