"""The tasks and CPU cores that SLURM has allocated to this process."""

import os
from pathlib import Path

MAX_STEP_ID = 0xFFFFFFF0  # SLURM reserves higher IDs for special steps, such as salloc's interactive shell


def count_srun_tasks() -> int:
    """Return the number of copies of this program that srun started, or 1 if it was not started by srun.

    `sbatch` and `salloc` also set SLURM_NTASKS, but start only one process. Lightning treats every job named
    "bash" or "interactive" as a single process, although `srun` in such a job starts several.
    """
    is_srun_step = 0 <= int(os.environ.get("SLURM_STEP_ID", -1)) <= MAX_STEP_ID
    if not is_srun_step or _is_started_from_pty_shell():
        return 1
    return int(os.environ.get("SLURM_NTASKS", 1))


def _is_started_from_pty_shell() -> bool:
    """Return whether this process descends from the shell of `srun --pty bash`, so no other task runs it."""
    task_pid = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task_pid == str(os.getpid()):
        return False
    # The tasks of a nested srun inherit SLURM_PTY_PORT from the shell, but their stdin is not a terminal.
    return Path(f"/proc/{task_pid}/fd/0").resolve().is_relative_to("/dev/pts")


def count_cores_per_rank(local_rank_count: int) -> int:
    """Return the number of CPU cores for each of this node's `local_rank_count` ranks.

    srun either binds each task to its own cores, or leaves all of the node's cores available to every task.
    """
    available_cores = os.process_cpu_count() or 1
    if count_srun_tasks() > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
        node_cores = int(os.environ.get("SLURM_CPUS_ON_NODE", available_cores))
        task_cores = int(os.environ.get("SLURM_CPUS_PER_TASK", node_cores // local_rank_count))
        return max(1, min(available_cores, task_cores))
    return max(1, available_cores // local_rank_count)
