import os
import subprocess

import pytest

from lit_vision.support.slurm import count_cores_per_rank, count_srun_tasks


def set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("job_name", ["train", "interactive", "bash"])
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        ({"SLURM_STEP_ID": "0"}, 2),
        ({}, 1),  # sbatch, or salloc on the login node
        ({"SLURM_STEP_ID": "4294967290"}, 1),  # salloc with LaunchParameters=use_interactive_step
    ],
)
def test_task_count_depends_on_the_step_and_not_on_the_job_name(monkeypatch, job_name, step, expected):
    set_environment(monkeypatch, {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": job_name, **step})
    assert count_srun_tasks() == expected


@pytest.mark.parametrize(("has_terminal", "expected"), [(True, 1), (False, 2)])
def test_a_pty_shell_runs_one_process_but_a_nested_srun_runs_several(monkeypatch, has_terminal, expected):
    step = {"SLURM_NTASKS": "2", "SLURM_STEP_ID": "0", "SLURM_PTY_PORT": "40000"}
    descriptors = os.openpty() if has_terminal else os.pipe()
    with subprocess.Popen(["sleep", "60"], stdin=descriptors[1]) as task:
        set_environment(monkeypatch, step | {"SLURM_TASK_PID": str(task.pid)})
        task_count = count_srun_tasks()
        task.kill()
    for descriptor in descriptors:
        os.close(descriptor)
    assert task_count == expected


@pytest.mark.parametrize(
    ("available_cores", "job"),
    [
        (32, {}),
        (32, {"SLURM_NTASKS": "4", "SLURM_CPUS_PER_TASK": "8"}),  # sbatch without srun
        (8, {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_CPUS_PER_TASK": "8"}),
        (64, {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_CPUS_PER_TASK": "8"}),
        (8, {"SLURM_NTASKS": "4", "SLURM_STEP_ID": "0", "SLURM_CPUS_ON_NODE": "32"}),
    ],
)
def test_cores_are_divided_among_four_ranks_exactly_once(monkeypatch, available_cores, job):
    monkeypatch.setattr("os.process_cpu_count", lambda: available_cores)
    set_environment(monkeypatch, job)
    assert count_cores_per_rank(4) == 8
