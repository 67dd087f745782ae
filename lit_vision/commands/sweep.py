"""`sweep`: run `fit` for each grid point and seed, and rank the results."""

import os
from pathlib import Path
from typing import Any

from filelock import FileLock

from lit_vision.config.validation import build_validated_classifier
from lit_vision.experiments.launcher import launch_runs, require_no_failure
from lit_vision.experiments.sweep_grid import (
    SweepRun,
    format_directory_name,
    get_flag_names,
    plan_runs,
    require_rankable,
)
from lit_vision.experiments.sweep_table import RESULT_FILES, GridPoint, SweepTable, write_ranking
from lit_vision.modules.selection_summary import print_selection_with_warnings
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.console import log_info
from lit_vision.support.errors import format_list, pluralize, require
from lit_vision.support.outputs import OutputWriter


def sweep(
    fit_flags: list[str],
    output: Path,
    grid: dict[str, Any] | None = None,
    seeds: list[int] | None = None,
    baseline: dict[str, Any] | str | None = None,
    index: int | None = None,
    accept_changes: bool = False,
    overwrite: bool = False,
) -> None:
    """Train a recipe for each grid point and seed. --config and other options are passed to `fit`.

    Args:
        output: The directory for the runs and the results. Repeating the command resumes unfinished runs.
        grid: A list of values for each `fit` flag to vary, such as '{model.lr: [3e-4, 1e-3]}'.
        seeds: The seeds to train each grid point with, such as '[0, 1, 2]'. By default, only 0.
        baseline: The reference grid point, as '{model.lr: 1e-3}' or its directory. By default, the first.
        index: Train only the run with this zero-based index.
        accept_changes: Keep runs that were trained with different code, and note them in the table.
        overwrite: Replace result files that were edited or that this command did not write.
    """
    grid = grid or {}
    seeds = [0] if seeds is None else seeds
    flag_names = [*grid, *get_flag_names(fit_flags)]
    require("seed_everything" not in flag_names, "a sweep sets seed_everything itself; use --seeds")
    environment = dict(os.environ)  # Planning sets variables that the subprocesses must not inherit.
    runs = plan_runs(fit_flags, grid, seeds, output, build_validated_classifier)
    require_rankable(runs)
    writer = OutputWriter("sweep", overwrite, {run.config.settings["data"]["source"] for run in runs})
    writer.require_replaceable(*(output / name for name in RESULT_FILES))
    for run in runs:
        run.require_compatible_directory(accept_changes)
    point_names = list(dict.fromkeys(run.name for run in runs))
    baseline_name = (
        format_directory_name(baseline) if isinstance(baseline, dict) else baseline or point_names[0]
    )
    require(
        baseline_name in point_names,
        f"--baseline {baseline_name} is not in the grid; choose one of {format_list(point_names)}",
    )
    finished_count = sum(run.is_finished for run in runs)
    grid_size = f"{pluralize(len(point_names), 'grid point')} x {pluralize(len(seeds), 'seed')}"
    log_info(f"{grid_size}; {finished_count} of {len(runs)} runs are finished", topic="Sweep")
    selections = {repr(run.config.selection): run.config.selection for run in runs}
    for selection in filter(None, selections.values()):
        print_selection_with_warnings(selection)

    failed_runs = launch_runs(runs, index, environment)
    finished_runs = [run for run in runs if run.is_finished]
    if finished_runs and (index is None or len(finished_runs) == len(runs)):
        with FileLock(output / ".lock"):  # The last jobs of an array may finish simultaneously.
            for run in finished_runs:
                run.require_compatible_directory(accept_changes)
            points = {
                name: _load_grid_point([run for run in runs if run.name == name]) for name in point_names
            }
            write_ranking(SweepTable(list(points.values()), points[baseline_name]), output, writer)
    require_no_failure(failed_runs, len(runs))


def _load_grid_point(runs: list[SweepRun]) -> GridPoint:
    """Load the results of `runs`, which differ only in their seeds."""
    finished_runs = [run for run in runs if run.is_finished]
    code_changes = [name for run in finished_runs for name in run.directory.find_code_changes(run.code)]
    return GridPoint(
        overrides=runs[0].overrides,
        runs={run.seed: FinishedRun(run.directory.path) for run in finished_runs},
        code_changes=list(dict.fromkeys(code_changes)),
    )
