"""Selection of the run directory for `fit`, and of the checkpoint that it resumes from."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_vision.checkpoint.io import Checkpoint
from lit_vision.support.console import format_python_command, log_info
from lit_vision.support.errors import ResumableError, SignalExit, require
from lit_vision.training.distributed import get_cluster_topology, is_launched_subprocess
from lit_vision.training.run_directory import RunDirectory

RUN_DIRECTORY_VARIABLE = "LIT_VISION_RUN_DIR"


def read_resumable_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, or a run directory's last.ckpt, and check that it has the training state."""
    checkpoint = Checkpoint.read(path, default_name="last.ckpt")
    require(
        checkpoint.started_epoch_count is not None,
        f"{checkpoint.path} has weights only; resume from last.ckpt, or start a new run with --init_from",
    )
    return checkpoint


def choose_run_directory(run_dir: Path | None, checkpoint: Checkpoint | None, recipe: str) -> RunDirectory:
    """Return `run_dir`, else the run whose last.ckpt is `checkpoint`, else a new directory in runs/."""
    if run_dir:
        return RunDirectory(run_dir)
    if is_launched_by_run():
        return RunDirectory(Path(os.environ[RUN_DIRECTORY_VARIABLE]))
    if checkpoint:
        path = checkpoint.path if len(checkpoint.path.parts) > 2 else checkpoint.path.resolve()
        run_directory = RunDirectory(path.parent.parent)
        if run_directory.last_checkpoint == path and run_directory.is_run_directory():
            return run_directory
    require(
        get_cluster_topology() is None,
        "--run_dir is required under torchrun or srun, so that all ranks use the same directory",
    )
    return RunDirectory.create(Path("runs", recipe))


def is_launched_by_run() -> bool:
    """Return whether rank 0 of a `fit` has started this process, after `export_run_directory`."""
    return is_launched_subprocess() and RUN_DIRECTORY_VARIABLE in os.environ


def export_run_directory(run_directory: RunDirectory) -> None:
    """Make the ranks that Lightning launches, which rerun the command, choose the same directory."""
    os.environ[RUN_DIRECTORY_VARIABLE] = str(run_directory.path)


def find_resume_checkpoint(run_directory: RunDirectory, checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Return the run's last.ckpt if it exists, so that a requeued job resumes; otherwise `checkpoint`."""
    if run_directory.last_checkpoint.exists() and not (
        checkpoint and run_directory.last_checkpoint.samefile(checkpoint.path)
    ):
        return read_resumable_checkpoint(run_directory.last_checkpoint)
    return checkpoint


@contextmanager
def print_resume_hint_on_error(
    run_directory: RunDirectory, trust_flags: list[str], script: str | None = None
) -> Iterator[None]:
    """Print the command that resumes the run if a signal or a resumable error stops it.

    Args:
        script: The user's entry point, which may have added settings that `-m lit_vision` lacks.
    """
    try:
        yield
    except SignalExit, ResumableError:
        if run_directory.last_checkpoint.exists():
            program = [script] if script else ["-m", "lit_vision"]
            command = format_python_command(
                *program, "fit", "--ckpt_path", run_directory.last_checkpoint, *trust_flags
            )
            log_info(command, topic="Resume with")
        raise
