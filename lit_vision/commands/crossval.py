"""`crossval`: evaluates each non-test image with a model that was not trained on it."""

import os
from pathlib import Path

from filelock import FileLock

from lit_vision.config.loading import parse_config
from lit_vision.config.validation import build_validated_classifier
from lit_vision.data.splits.folds import NO_FOLD, assign_folds
from lit_vision.data.splits.holdout import SplitInputs
from lit_vision.data.summary import print_label_summary
from lit_vision.experiments.crossval import RESULT_FILES, read_fold_results, write_results
from lit_vision.experiments.crossval_probe import evaluate_probe_folds, is_probe_only
from lit_vision.experiments.launcher import launch_runs, require_no_failure
from lit_vision.experiments.sweep_grid import plan_runs, reject_reserved_flags, resolve_auto_flags
from lit_vision.modules.selection_summary import print_selection_with_warnings
from lit_vision.support.console import log_info
from lit_vision.support.errors import require, require_range
from lit_vision.support.outputs import OutputWriter


def crossval(
    fit_flags: list[str],
    output: Path,
    folds: int = 5,
    index: int | None = None,
    accept_changes: bool = False,
    overwrite: bool = False,
) -> None:
    """Cross-validate a recipe, and list suspect labels. --config and other flags are passed to `fit`.

    Args:
        output: The directory for the runs and results. Repeating the command resumes the unfinished folds.
        folds: The number of folds to divide the training and validation images into.
        index: Train only the fold with this zero-based index.
        accept_changes: Keep the folds that were trained before a code change. The report lists them.
        overwrite: Replace an output file that was edited or that this command did not write.
    """
    require_range(2, folds=folds)
    require_range(0, folds - 1, index=index)
    reject_reserved_flags(fit_flags, "data.fold", "data.folds")
    environment = dict(os.environ)  # the runs must not inherit variables that validation sets
    config = parse_config("fit", fit_flags)
    writer = OutputWriter("crossval", overwrite, [config.settings["data"]["source"]])
    writer.require_replaceable(*(output / name for name in RESULT_FILES))
    require(
        config.settings["data"]["fold"] is None, "crossval sets data.fold itself; remove it from the config"
    )
    fit_flags, config = resolve_auto_flags(fit_flags, output)  # all folds get one backbone and length
    data, model = build_validated_classifier(config)
    split_inputs = SplitInputs.from_index(data.index, model.lineage)
    fold_ids = assign_folds(data.splits, folds, config.settings["data"]["split_seed"], split_inputs)
    fold_summary = f"{(fold_ids != NO_FOLD).sum():,} images in {folds} folds"
    log_info(f"{fold_summary}; the {len(data.splits['test']):,} test images are excluded", topic="Data")
    print_label_summary(data.splits)
    if config.selection:
        print_selection_with_warnings(config.selection)

    if is_probe_only(config, model):
        if index:
            log_info("A probe's folds share one feature pass, so --index 0 evaluates all of them.")
        else:
            results = evaluate_probe_folds(config, data, model, fold_ids)
            write_results(config, data, fold_ids, results, [], output, writer)
        return
    flags = [*fit_flags, f"--data.folds={folds}"]
    grid = {"data.fold": list(range(folds))}
    runs = plan_runs(flags, grid, [config.run.seed_everything], output, build_validated_classifier)
    for run in runs:
        run.require_compatible_directory(accept_changes)
    require_no_failure(launch_runs(runs, index, environment), folds)
    if all(run.is_finished for run in runs):
        with FileLock(output / ".lock"):  # the last jobs of an array may finish concurrently
            for run in runs:
                run.require_compatible_directory(accept_changes)
            results, warnings = read_fold_results(runs, data, fold_ids)
            write_results(config, data, fold_ids, results, warnings, output, writer)
