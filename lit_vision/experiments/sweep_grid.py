"""Expands a sweep's grid into runs, and validates all of them before the first one starts."""

import io
import json
import re
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path
from typing import Any

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.auto_settings import (
    apply_selection,
    get_overrides,
    has_auto_settings,
    load_shared_selection,
)
from lit_vision.config.diff import diff_settings, diff_teacher
from lit_vision.config.loading import parse_config
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.modules.classifier import Classifier
from lit_vision.reporting.run_record import FinishedRun
from lit_vision.support.errors import InputError, format_list, require, require_range
from lit_vision.support.files import hash_values
from lit_vision.training.provenance import CodeVersions
from lit_vision.training.run_directory import RunDirectory
from lit_vision.training.trainer import build_trainer

# The part of `fit` that precedes constructing the Trainer.
BuildFunction = Callable[[Config], tuple[ImageData, Classifier]]


@dataclass(frozen=True)
class SweepRun:
    """One grid point with one seed.

    Attributes:
        overrides: The grid point's value for each grid key.
        name: The name of the grid point's directory.
        flags: The arguments of `fit`, except the seed and the run directory.
        config: The parsed `flags`.
        code: The versions of the source files and libraries at planning time.
        data_fingerprint: A hash of the images and labels.
        validation_fingerprint: A hash of the validation images and the monitor, or `None` without validation.
        seed: The value of `seed_everything`.
        output_directory: The sweep's `--output`.
    """

    overrides: dict[str, Any]
    name: str
    flags: list[str]
    config: Config
    code: CodeVersions
    data_fingerprint: str
    validation_fingerprint: str | None
    seed: int = 0
    output_directory: Path = Path()

    @property
    def directory(self) -> RunDirectory:
        return RunDirectory(self.output_directory / self.name / f"seed{self.seed}")

    @property
    def argv(self) -> list[str]:
        return [*self.flags, f"--seed_everything={self.seed}", f"--run_dir={self.directory.path}"]

    @property
    def is_finished(self) -> bool:
        return self.directory.summary.exists()

    def require_compatible_directory(self, accept_changes: bool) -> None:
        """Raise `InputError` if the run directory was trained with different settings, data or code."""
        directory = self.directory
        if not (directory.last_checkpoint.exists() or self.is_finished):
            return
        differences = format_list(self._find_differences())
        require(
            not differences,
            f"{directory.path} contains a different experiment; these differ: {differences}\n"
            "Choose another --output",
        )
        code_changes = format_list(directory.find_code_changes(self.code))
        require(
            accept_changes or not code_changes,
            f"{directory.path} was trained before a change to {code_changes}\n"
            "If results are unaffected, add --accept_changes true; otherwise choose another --output",
        )

    def _find_differences(self) -> list[str]:
        """Describe how the stored run's settings, data and teacher differ from the planned ones."""
        directory = self.directory
        stored_settings = self.config.with_defaults(directory.read_settings())
        expected_settings = self.config.settings | {"seed_everything": self.seed}
        changes = diff_settings(self.config, stored_settings, expected_settings, "runtime_only")
        differences = [str(change) for change in changes]
        if self.is_finished:
            stored_fingerprint = FinishedRun(directory.path).summary["data_fingerprint"]
        else:
            stored_fingerprint = Checkpoint.read(directory.last_checkpoint).data_state["fingerprint"]
        if stored_fingerprint != self.data_fingerprint:
            differences.append("the data (an image or a label)")
        if self.config.settings["model"]["init_args"].get("teacher"):
            checkpoint = Checkpoint.read(
                directory.best_checkpoint if self.is_finished else directory.last_checkpoint
            )
            differences += diff_teacher(self.config, checkpoint)
        return differences


def plan_runs(
    flags: list[str], grid: dict[str, Any], seeds: list[int], output_directory: Path, build: BuildFunction
) -> list[SweepRun]:
    """Return the runs in `--index` order: the seed varies fastest, and the first grid key slowest."""
    reject_reserved_flags([*grid, *flags])
    for name, values in {**grid, "seeds": seeds}.items():
        require(isinstance(values, list) and values, f"{name} needs a list of values, such as {name}: [1, 2]")
    for seed in seeds:
        require_range(0, 2**32 - 1, seeds=seed)
    require(len(set(seeds)) == len(seeds), f"--seeds {seeds} lists a seed twice; remove the duplicate")

    unseeded_runs = [
        _plan_run(flags, dict(zip(grid, values, strict=True)), output_directory, build)
        for values in product(*grid.values())
    ]
    for first_run, second_run in combinations(unseeded_runs, 2):
        require(
            first_run.config.settings != second_run.config.settings,
            f"{first_run.name} and {second_run.name} have the same settings; remove one from --grid",
        )
    return [
        replace(run, seed=seed, output_directory=output_directory) for run in unseeded_runs for seed in seeds
    ]


def get_flag_names(flags: list[str]) -> list[str]:
    """Return `flags` without the `--` prefix and the `=value` suffix."""
    return [flag.partition("=")[0].removeprefix("--") for flag in flags]


def reject_reserved_flags(flags: list[str], *extra_reserved_names: str) -> None:
    """Raise `InputError` if `flags` includes one that the command sets for each run."""
    reserved_names = ("run_dir", "ckpt_path", *extra_reserved_names)
    for name in get_flag_names(flags):
        require(name not in reserved_names, f"this command sets {name} itself; see its --help")


def require_rankable(runs: list[SweepRun]) -> None:
    """Raise `InputError` unless all runs share their validation images and monitor."""
    for run in runs:
        require(
            run.validation_fingerprint,
            "a sweep is ranked by validation, so data.val_fraction must be above 0",
        )
        require(
            run.validation_fingerprint == runs[0].validation_fingerprint,
            f"{runs[0].name} and {run.name} differ in data, validation images or monitor, "
            "so they cannot be ranked; run them in separate sweeps",
        )


def _plan_run(
    common_flags: list[str], overrides: dict[str, Any], output_directory: Path, build: BuildFunction
) -> SweepRun:
    """Validate one grid point by building its data, model and Trainer."""
    flag_values = _format_flag_values(overrides)
    try:
        with redirect_stdout(io.StringIO()):
            flags, config = resolve_auto_flags([*common_flags, *_format_flags(overrides)], output_directory)
            data, _ = build(config)
            build_trainer(config.get_arguments("trainer"))
    except InputError as error:
        grid_point = format_list(f"{name} {value}" for name, value in flag_values.items())
        raise InputError(f"with {grid_point}: {error}" if overrides else error) from error
    validation_fingerprint = hash_values(
        data.index.fingerprint,
        data.splits["val"].tolist(),
        config.settings["monitor"],
        config.settings["monitor_mode"],
        config.settings["trainer"]["limit_val_batches"],
    )
    return SweepRun(
        overrides=overrides,
        name=format_directory_name(overrides),
        flags=flags,
        config=config,
        code=config.get_code_versions(),
        data_fingerprint=data.index.fingerprint,
        validation_fingerprint=validation_fingerprint if data.splits.has_validation else None,
    )


def resolve_auto_flags(flags: list[str], output_directory: Path) -> tuple[list[str], Config]:
    """Append the flags that fix the backbone and the length, so that no run chooses them again."""
    config = parse_config("fit", flags)
    if not has_auto_settings(config):
        return flags, config
    selection = load_shared_selection(config, output_directory)
    return [*flags, *_format_flags(get_overrides(config, selection))], apply_selection(config, selection)


def _format_flags(overrides: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in _format_flag_values(overrides).items()]


def _format_flag_values(overrides: dict[str, Any]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in overrides.items()}


def format_directory_name(overrides: dict[str, Any]) -> str:
    """Return a readable name that is unique to `overrides`, even on a case-insensitive file system."""
    flag_values = sorted(_format_flag_values(overrides).items())
    full_name = ",".join(f"{name}={value}" for name, value in flag_values) or "recipe"
    sanitized_name = re.sub(r"[^a-z0-9_=,.+-]+", "_", full_name.lower())[:100]
    return full_name if sanitized_name == full_name else f"{sanitized_name}-{hash_values(full_name)[:6]}"
