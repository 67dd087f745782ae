"""Two torchrun nodes in separate network namespaces, each with its own cache."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cluster.conftest import run_command, wait_until
from tests.processes import FAULT_INJECTOR_ARGS, start_process, wait_for_process
from tests.samples import PROJECT_ROOT, have_same_weights

pytestmark = pytest.mark.cluster

# Delays the scan, and shortens Lightning's timeout to 20 s.
SLOW_SCAN_SITECUSTOMIZE = """
from datetime import timedelta
import pathlib, time
from lightning.pytorch.strategies import DDPStrategy
from lit_vision.training.distributed import DataBarrier

def init_and_sleep(self, init=DataBarrier.__init__):
    init(self)
    pathlib.Path("slept{delay_seconds}").touch()
    time.sleep({delay_seconds})

DataBarrier.__init__ = init_and_sleep
DDPStrategy.__init__.__defaults__ = tuple(
    timedelta(seconds=20) if isinstance(value, timedelta) else value
    for value in DDPStrategy.__init__.__defaults__
)
"""


@pytest.fixture
def start_nodes(namespaces, tiny_run_args):
    def start_torchrun(run_directory, environments=({}, {}), **faults):
        torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.0.0.1"]
        flags = [*FAULT_INJECTOR_ARGS, "--trainer.max_epochs", 4, "--run_dir", run_directory]
        return [
            start_process(
                *("fit", *tiny_run_args, *flags),
                inside=["ip", "netns", "exec", namespace],
                launcher=[*torchrun, f"--node-rank={node_rank}"],
                environment={
                    "GLOO_SOCKET_IFNAME": "eth",  # CPU ranks exchange gradients over gloo
                    "LIT_VISION_CACHE": f"cache{node_rank}",
                    **environments[node_rank],
                },
                **faults,
            )
            for node_rank, namespace in enumerate(namespaces)
        ]

    yield start_torchrun
    for namespace in namespaces:
        kill_processes(namespace)


def kill_processes(namespace):
    for pid in run_command("ip", "netns", "pids", namespace).split():
        subprocess.run(["kill", "-KILL", pid], capture_output=True)


def test_a_run_resumes_to_the_same_weights_after_a_node_is_killed(start_nodes, namespaces):
    assert ["Finished" in wait_for_process(node) for node in start_nodes("uninterrupted")] == [True, False]
    assert all(any(Path(f"cache{node_rank}/scans").iterdir()) for node_rank in (0, 1))

    first_node, second_node = start_nodes("resumed", step=12, rank=1, wait_for_signal=True)
    wait_until(Path("waiting").exists)
    kill_processes(namespaces[1])
    wait_for_process(second_node, -signal.SIGKILL)
    output = first_node.communicate(timeout=120)[0].partition("Traceback")[0]  # the traceback is torchrun's
    assert first_node.returncode == 1
    assert "another rank has exited" in output
    assert "Resume with" in output

    assert ["from step 10" in wait_for_process(node) for node in start_nodes("resumed")] == [True, False]
    assert have_same_weights("uninterrupted", "resumed")


def test_a_slow_first_scan_does_not_time_out_the_other_node(start_nodes):
    environments = []
    for node_rank, delay_seconds in enumerate((0, 45)):
        site_directory = Path(f"site{node_rank}")
        site_directory.mkdir()
        source = SLOW_SCAN_SITECUSTOMIZE.format(delay_seconds=delay_seconds)
        (site_directory / "sitecustomize.py").write_text(source)
        environments.append({"PYTHONPATH": os.pathsep.join([str(site_directory), str(PROJECT_ROOT)])})
    nodes = start_nodes("run", environments)
    assert ["Finished" in wait_for_process(node) for node in nodes] == [True, False]
    assert Path("slept45").exists()  # Python only warns if sitecustomize fails
