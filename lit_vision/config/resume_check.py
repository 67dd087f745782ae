"""Checks that a command continues the experiment in its run directory, instead of mixing in another."""

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.config.diff import LENGTH_TAGS, RESUMABLE_TAGS, diff_settings, diff_teacher
from lit_vision.config.schema import Config
from lit_vision.data.datamodule import ImageData
from lit_vision.support.console import log_info, log_warning
from lit_vision.support.errors import format_list, require
from lit_vision.support.settings import flatten_settings, get_annotated_parameters
from lit_vision.training.run_directory import RunDirectory

NEW_RUN_HINT = "For a new run, choose another --run_dir and omit --ckpt_path; --init_from keeps the weights"


def check_run_directory(
    config: Config, directory: RunDirectory, checkpoint: Checkpoint | None, data: ImageData
) -> bool:
    """Raise if the directory holds another experiment. Return whether this one is already finished."""
    if directory.best_checkpoint.exists() and not directory.last_checkpoint.exists():
        is_extended = _require_same_run(config, Checkpoint.read(directory.best_checkpoint), data)
        require(
            not is_extended,
            f"{directory.last_checkpoint} is missing, so the run cannot resume; use --init_from",
        )
    if checkpoint and directory.last_checkpoint.exists() and directory.is_run_directory():
        _require_unedited_config(config, directory, checkpoint)
    is_extended = checkpoint is not None and _require_same_run(config, checkpoint, data)
    if directory.last_checkpoint.exists() and not Checkpoint.read_if_intact(directory.best_checkpoint):
        if directory.best_checkpoint.exists():
            log_warning(
                f"{directory.best_checkpoint} is truncated, so the best checkpoint is selected "
                "from this step on"
            )
        return False
    return directory.summary.exists() and not is_extended


def _require_unedited_config(config: Config, directory: RunDirectory, checkpoint: Checkpoint) -> None:
    """Raise if config.yaml was edited, since a resume reads the checkpoint's settings and rewrites it."""
    written = flatten_settings(directory.read_settings())
    stored = flatten_settings(checkpoint.config)
    requested = flatten_settings(config.settings)
    edits = {
        name: written[name] for name in stored if name in written and written[name] != requested.get(name)
    }
    # config.yaml is written first, so in an extended run its length can be ahead of the checkpoint's.
    ignored_tags = RESUMABLE_TAGS if directory.summary.exists() else RESUMABLE_TAGS + LENGTH_TAGS
    changes = diff_settings(config, stored, stored | edits, *ignored_tags)
    require(
        not changes,
        f"{directory.config} has been edited: {format_list(changes)}. Pass it as --config, or revert it",
    )


def _require_same_run(config: Config, checkpoint: Checkpoint, data: ImageData) -> bool:
    """Raise if the settings or the data define another experiment. Return whether its length has changed."""
    stored = flatten_settings(config.with_defaults(checkpoint.config))
    requested = flatten_settings(config.settings)
    # These files may move, but may not be added or removed.
    file_settings = get_annotated_parameters(config.model_class, "init_only", "relocatable")
    conflicts: list[object] = [
        name
        for name in ["init_from", *(f"model.{name}" for name in file_settings)]
        if bool(stored.get(name)) != bool(requested.get(name))
    ]
    conflicts += diff_settings(config, stored, requested, *RESUMABLE_TAGS, *LENGTH_TAGS)
    if checkpoint.data_state.get("fingerprint") != data.index.fingerprint:
        conflicts.append("data.source (different images or labels, or read with another data.layout)")
    conflicts += diff_teacher(config, checkpoint)
    require(
        not conflicts,
        f"cannot resume {checkpoint.path}; these differ: {format_list(conflicts)}\n"
        f"To resume it with its own settings, give only --ckpt_path. {NEW_RUN_HINT}",
    )

    progress = {
        "trainer.max_epochs": checkpoint.started_epoch_count or 0,
        "trainer.max_steps": checkpoint.step,
    }
    for name, completed in progress.items():
        limit = requested[name]
        require(limit in (None, -1) or limit >= completed, f"{name} is below the {completed} already run")

    changes = diff_settings(config, stored, requested)
    if changes != diff_settings(config, stored, requested, "schedule_length"):
        effect = "the schedule is recomputed for the new length"
        if "lr_scheduler" in config.settings or not config.has_builtin_schedule:
            effect = (
                "a custom scheduler continues from its saved state, and is not stretched to the new length"
            )
        log_info(f"{format_list(changes)}; {effect}", topic="Changed")
    elif changes:
        log_info(format_list(changes), topic="Changed")
    return changes != diff_settings(config, stored, requested, *LENGTH_TAGS)
