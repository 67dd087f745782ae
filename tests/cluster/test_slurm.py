"""scripts/train.sbatch, interactive allocations and a sweep's job array, on a real SLURM cluster."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.cluster.conftest import wait_until
from tests.processes import FAULT_INJECTOR_ARGS
from tests.samples import PROJECT_ROOT, have_same_weights, read_checkpoint, read_summary

pytestmark = pytest.mark.cluster


@pytest.fixture
def submit_job(run_slurm, tiny_run_args):
    """Return a function that submits train.sbatch, with reduced resources, and returns the job ID."""
    script = (PROJECT_ROOT / "scripts/train.sbatch").read_text()
    script = script.replace("--nodes=2", "--nodes=1").replace("per-node=4", "per-node=2")
    script = script.replace("#SBATCH --gres=gpu:4\n", "").replace("per-task=8", "per-task=4")
    Path("train.sbatch").write_text(script)
    Path(".venv").symlink_to(sys.prefix)
    flags = [
        *tiny_run_args,
        *FAULT_INJECTOR_ARGS,
        *("--data.image_size", 8, "--data.augment.crop_padding", 1, "--trainer.max_epochs", 4),
    ]

    def run_sbatch(*options, **faults):
        variables = {"PYTHONPATH": str(PROJECT_ROOT), "FAULT_INJECTION": json.dumps(faults)}
        return run_slurm("sbatch", "--parsable", *options, "train.sbatch", *flags, **variables)

    return run_sbatch


def get_job_fields(run_slurm, job_id):
    return dict(re.findall(r"(\w+)=(\S*)", run_slurm("scontrol", "show", "job", job_id)))


def wait_for_job(run_slurm, job_id):
    """Wait until the job has left the queue, and return its output."""
    wait_until(lambda: not run_slurm("squeue", "--noheader", "--jobs", job_id))
    return Path(f"slurm-{job_id}.out").read_text()


def test_a_job_at_its_time_limit_is_requeued_and_ends_with_the_same_weights(run_slurm, submit_job):
    assert "2 devices" in wait_for_job(run_slurm, submit_job("--job-name=uninterrupted"))
    job_id = submit_job("--job-name=resumed", step=7, wait_for_signal=True)
    wait_until(Path("waiting").exists)
    run_slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=2")  # USR1 is sent 2 minutes before it
    wait_until(lambda: get_job_fields(run_slurm, job_id)["JobState"] == "PENDING")
    (uninterrupted_run,) = Path("runs/slurm").glob("uninterrupted-*")
    (resumed_run,) = Path("runs/slurm").glob("resumed-*")
    assert read_checkpoint(resumed_run)["global_step"] == 8
    run_slurm("scontrol", "update", f"JobId={job_id}", "TimeLimit=60")
    output = wait_for_job(run_slurm, job_id)
    assert "from step 8" in output
    assert "Traceback" not in output
    fields = get_job_fields(run_slurm, job_id)
    assert (fields["JobState"], fields["Restarts"]) == ("COMPLETED", "1")
    assert have_same_weights(uninterrupted_run, resumed_run)


def test_the_same_command_resumes_after_scancel_and_after_a_rank_is_killed(run_slurm, submit_job):
    job_id = submit_job(step=2, wait_for_signal=True)
    wait_until(Path("waiting").exists)
    run_slurm("scancel", job_id)
    wait_for_job(run_slurm, job_id)
    fields = get_job_fields(run_slurm, job_id)
    assert (fields["JobState"], fields["Restarts"]) == ("CANCELLED", "0")

    job_id = submit_job(step=12, rank=1, signals=["SIGKILL"])
    output = wait_for_job(run_slurm, job_id)
    assert "from step 3" in output
    assert "Traceback" not in output
    assert get_job_fields(run_slurm, job_id)["JobState"] == "FAILED"

    assert "from step 10" in wait_for_job(run_slurm, submit_job())
    assert read_summary(*Path("runs/slurm").iterdir())["steps"] == 20


def test_a_job_without_srun_runs_as_one_process(run_slurm, tiny_run_args):
    command = shlex.join([sys.executable, "-m", "lit_vision", "fit", *tiny_run_args])
    job_id = run_slurm("sbatch", "--parsable", "--ntasks-per-node=2", "--wrap", command)
    output = wait_for_job(run_slurm, job_id)
    assert "Finished" in output
    assert "start it with srun" in output


def test_srun_in_an_interactive_allocation_starts_one_run(run_slurm, tiny_run_args):
    allocation = ["salloc", "--job-name=interactive", "--ntasks-per-node=2"]
    command = [sys.executable, "-m", "lit_vision", "fit", *tiny_run_args, "--run_dir", "run"]
    output = run_slurm(*allocation, "srun", *command, PYTHONPATH=str(PROJECT_ROOT))
    assert "2 devices" in output
    assert output.count("Finished") == 1


@pytest.mark.parametrize("shell_command", ["salloc --ntasks-per-node=2", "srun --ntasks-per-node=2 --pty sh"])
def test_an_interactive_shell_counts_tasks_only_under_srun(run_slurm, shell_command):
    Path("count.py").write_text(
        "import sys\n"
        "from lit_vision.support.slurm import count_srun_tasks\n"
        "print(count_srun_tasks(), file=open(sys.argv[1], 'a'))\n"
    )
    python = shlex.quote(sys.executable)
    Path("input").write_text(
        f"{python} count.py shell\nsrun --overlap {python} count.py srun </dev/null\nexit\n"
    )
    # `script` provides the terminal that both commands require.
    terminal_command = f"script --quiet --command '{shell_command}' /dev/null < input"
    run_slurm("timeout", "120", "sh", "-c", terminal_command, PYTHONPATH=str(PROJECT_ROOT), SHELL="/bin/sh")
    assert Path("shell").read_text().split() == ["1"]
    assert Path("srun").read_text().split() == ["2", "2"]


def test_each_task_uses_all_of_its_cores(run_slurm):
    code = (
        "import os; from lit_vision.support.slurm import count_cores_per_rank; "
        "os.process_cpu_count = lambda: 4; print(count_cores_per_rank(2))"
    )
    output = run_slurm("srun", "--ntasks-per-node=2", "--cpus-per-task=4", sys.executable, "-c", code)
    assert output.split() == ["4", "4"]


def test_a_sweep_runs_as_a_job_array(run_slurm, tiny_run_args):
    flags = "--grid '{model.lr: [1e-2, 1e-3]}' --seeds '[0]' --output sweep --index $SLURM_ARRAY_TASK_ID"
    command = " ".join([sys.executable, "-m lit_vision sweep", *tiny_run_args, flags])
    job_id = run_slurm("sbatch", "--parsable", "--array=0-1", "--wrap", command)
    wait_until(lambda: not run_slurm("squeue", "--noheader", "--jobs", job_id))
    assert len(Path("sweep/results.csv").read_text().splitlines()) == 3
