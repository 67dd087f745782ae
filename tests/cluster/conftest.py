"""A private single-node SLURM cluster on loopback, and two nodes simulated by network namespaces."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from tests.processes import find_free_port

SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
ReturnToService=2
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def skip_unless_installed(packages, *programs):
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    if not is_root or not all(map(shutil.which, programs)):
        pytest.skip(f"requires root, and: apt-get install --no-install-recommends {packages}")


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timeout after {timeout_seconds} s"
        time.sleep(0.2)


def run_command(*arguments, **options):
    result = subprocess.run([*map(str, arguments)], capture_output=True, text=True, check=True, **options)
    return result.stdout.strip()


@pytest.fixture(scope="session")
def run_slurm():
    """Start the cluster, and yield a function that runs a SLURM command on it and returns the output."""
    skip_unless_installed("slurmctld slurmd slurm-client munge", "slurmctld", "slurmd", "sbatch", "munged")
    # tmp_path would exceed the maximum length of a socket path.
    with tempfile.TemporaryDirectory() as directory_name, contextlib.ExitStack() as daemons:
        directory = Path(directory_name)
        (directory / "slurm.conf").write_text(
            SLURM_CONF.format(
                directory=directory, controller_port=find_free_port(), node_port=find_free_port()
            )
        )
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(os.urandom(128))
        environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))
        }
        environment |= {
            "SLURM_CONF": str(directory / "slurm.conf"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",  # CPU ranks exchange gradients over gloo
        }

        def run_slurm_command(*arguments, **variables):
            return run_command(*arguments, env=environment | variables)

        def start_daemon(*arguments):
            log_file = daemons.enter_context((directory / f"{arguments[0]}.log").open("w"))
            process = daemons.enter_context(
                subprocess.Popen(arguments, env=environment, stdout=log_file, stderr=log_file)
            )
            daemons.callback(process.terminate)

        file_flags = [f"--{name}-file={directory}/{name}" for name in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *file_flags)
        wait_until((directory / "munge.socket").exists, 20)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: run_slurm_command("sinfo", "--noheader", "--format=%t") == "idle", 60)
        yield run_slurm_command
        run_slurm_command("scancel", "--me")
        wait_until(lambda: not run_slurm_command("squeue", "--noheader"), 90)


@pytest.fixture
def namespaces():
    """Yield the names of two network namespaces, linked only to each other by `eth`: 10.0.0.1 and .2."""
    skip_unless_installed("iproute2", "ip")
    names = [f"lit-vision-{os.getpid()}-{number}" for number in (1, 2)]
    with contextlib.ExitStack() as cleanup:
        try:
            for name in names:
                run_command("ip", "netns", "add", name)
                cleanup.callback(run_command, "ip", "netns", "delete", name)
            run_command(
                "ip", "-n", names[0], "link", "add", "eth", "type", "veth", "peer", "eth", "netns", names[1]
            )
        except subprocess.CalledProcessError as error:
            pytest.skip(f"requires network namespaces: {error.stderr.strip()}")
        for number, name in enumerate(names, 1):
            run_command("ip", "-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "eth")
            for interface in ("lo", "eth"):
                run_command("ip", "-n", name, "link", "set", interface, "up")
        yield names
