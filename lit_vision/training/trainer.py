"""Builds the Trainer from the user's settings and the built-in components, and translates its exceptions."""

import errno
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger

from lit_vision.checkpoint.io import AtomicCheckpointIO
from lit_vision.support.errors import (
    DivergenceError,
    InputError,
    ResumableError,
    RunError,
    SignalExit,
)
from lit_vision.support.lightning_compat import has_trained
from lit_vision.training.distributed import (
    build_lost_rank_error,
    configure_ddp,
    destroy_process_group,
    get_cluster_settings,
    is_launched_subprocess,
    is_lost_rank,
    terminate_subprocesses,
)
from lit_vision.training.hardware import choose_hardware, tune_process
from lit_vision.training.loggers import suppress_io_errors
from lit_vision.training.signals import LocalSignalExit, register_immediate_exit

WRITE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)
OUT_OF_MEMORY_MESSAGE = (
    "out of memory. Add --config low_memory, which sets --model.grad_checkpointing and splits each\n"
    "batch (--micro_batches 4; raise it if needed). Otherwise lower --data.batch_size or\n"
    "--data.image_size, or choose a smaller model"
)
WORKER_KILLED_MESSAGE = (
    "a loader worker was killed, usually because memory ran out; saved checkpoints are intact.\n"
    "Lower --data.num_workers, or raise the container's shared memory limit"
)


def build_trainer(
    settings: dict[str, Any],
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    cpu_bf16: bool = False,
    checkpoint_io: AtomicCheckpointIO | None = None,
    trainer_class: type[Trainer] = Trainer,
) -> Trainer:
    """Create a Trainer for this hardware and launcher.

    Args:
        settings: The user's Trainer arguments.
        callbacks: Built-in callbacks, which precede those in `settings`.
        loggers: Built-in loggers, which precede those in `settings`.
        cpu_bf16: Whether the precision defaults to bf16-mixed on a CPU with native bf16 instructions.
        checkpoint_io: The checkpoint plugin; the default is a plain `AtomicCheckpointIO`.
        trainer_class: The class to instantiate.
    """
    user_callbacks = to_list(settings["callbacks"])
    all_callbacks = [*callbacks, *user_callbacks]
    cluster_settings, cluster_plugins = get_cluster_settings(settings)
    overrides = {
        "callbacks": all_callbacks,
        "logger": [*loggers, *to_list(settings["logger"])],
        "plugins": [checkpoint_io or AtomicCheckpointIO(), *cluster_plugins, *to_list(settings["plugins"])],
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in all_callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in user_callbacks),
        "enable_model_summary": bool(settings["enable_model_summary"]),
        **choose_hardware(settings["accelerator"], settings["precision"], cpu_bf16),
    }
    try:
        trainer = trainer_class(**settings | overrides | cluster_settings)
    except (MisconfigurationException, ValueError, TypeError) as error:
        raise InputError(f"invalid trainer settings: {error}") from error
    for logger in trainer.loggers:
        suppress_io_errors(logger)
    tune_process(trainer)
    configure_ddp(trainer)
    return trainer


@contextmanager
def translate_exceptions(trainer: Trainer) -> Iterator[None]:
    """Convert the failures that a user can fix into a `RunError`, and shut down the other ranks."""
    try:
        with _suppress_repeated_worker_errors():
            yield
        destroy_process_group()
    except (SignalExit, DivergenceError) as error:
        # Rank 0 reports these for all ranks. Lightning kills it as soon as a subprocess exits non-zero.
        status = 0 if is_launched_subprocess() else error.status
        if isinstance(error, LocalSignalExit):
            register_immediate_exit(status)
        else:  # every rank has raised the same error
            destroy_process_group()
        terminate_subprocesses(trainer, timeout_seconds=10)
        if status == 0:
            raise SystemExit(0) from error
        raise
    except Exception as error:
        terminate_subprocesses(trainer, timeout_seconds=0)
        if run_error := _convert_to_run_error(error, trainer):
            register_immediate_exit(run_error.status)
            raise run_error from error
        register_immediate_exit(error.status if isinstance(error, RunError) else 1)
        raise


def _convert_to_run_error(error: Exception, trainer: Trainer) -> RunError | None:
    """Return a `RunError` that gives the cause of `error` and the fix, or None if there is none to add."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error):
        return RunError(OUT_OF_MEMORY_MESSAGE)
    if isinstance(error, RunError) and "in DataLoader worker" in str(error):
        # torch prepends the worker's traceback to the message.
        message = str(error).rpartition(f"{type(error).__name__}: ")[2]
        return type(error)(message.strip())
    if is_lost_rank(error):
        return build_lost_rank_error(error)
    if _is_worker_killed_error(error):
        return ResumableError(WORKER_KILLED_MESSAGE)
    if isinstance(error, OSError) and error.errno in WRITE_ERRNOS:
        return RunError(f"cannot write to the run directory: {error}; saved checkpoints are intact")
    # Lightning validates some settings only after it has the data loaders.
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    is_from_lightning = frame.f_globals["__name__"].startswith("lightning.")
    is_settings_error = is_from_lightning and type(error) in (MisconfigurationException, ValueError)
    if is_settings_error and not has_trained(trainer):
        return InputError(f"invalid trainer settings: {str(error).strip()}")
    return None


def _is_worker_killed_error(error: BaseException | None) -> bool:
    return isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid")


@contextmanager
def _suppress_repeated_worker_errors() -> Iterator[None]:
    """Hide the traceback that torch prints from a loader's destructor when several workers were killed."""
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if not _is_worker_killed_error(unraisable.exc_value):
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
    try:
        yield
    finally:
        sys.unraisablehook = previous_hook


def to_list(setting: Any) -> list[Any]:
    """Return the callbacks, loggers or plugins in a Trainer setting, which may be one, several or a flag."""
    if setting is None or isinstance(setting, bool):
        return []
    return list(setting) if isinstance(setting, list | tuple) else [setting]
