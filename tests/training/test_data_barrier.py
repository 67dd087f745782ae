"""DataBarrier, with ranks that are forked from the test process and configured as srun would."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

from lit_vision.support.errors import RunError
from lit_vision.training import distributed
from lit_vision.training.distributed import DataBarrier
from tests.processes import find_free_port

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def run_rank(rank, environment, scan_dataset):
    atexit._clear()  # the handlers of the test process
    os.environ.update(environment, SLURM_PROCID=str(rank))
    try:
        barrier = DataBarrier()  # raises if another rank exits before this one has finished the rendezvous
        index = SimpleNamespace(fingerprint=scan_dataset())
        barrier.synchronize(SimpleNamespace(dataset=SimpleNamespace(index=index)))
    except RunError as error:
        Path(f"error{rank}.txt").write_text(str(error))
        sys.exit(error.status)
    assert threading.active_count() == 1


def run_ranks(*scan_functions):
    """Run one rank for each function, which returns its dataset fingerprint. Return the exit statuses."""
    environment = {
        "SLURM_STEP_ID": "0",
        "SLURM_NTASKS": str(len(scan_functions)),
        "SLURM_NTASKS_PER_NODE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(find_free_port()),
        "GLOO_SOCKET_IFNAME": "missing",  # creating a gloo group would fail
    }
    processes = [
        multiprocessing.get_context("fork").Process(target=run_rank, args=(rank, environment, scan_dataset))
        for rank, scan_dataset in enumerate(scan_functions)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + 25  # less than the default HEARTBEAT_TIMEOUT
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def kill_rank():
    os.kill(os.getpid(), signal.SIGKILL)


def exit_rank():
    atexit._run_exitfuncs()
    os._exit(3)


@pytest.fixture(autouse=True)
def short_heartbeat_interval(monkeypatch):
    monkeypatch.setattr(distributed, "HEARTBEAT_INTERVAL", timedelta(seconds=0.05))


@pytest.fixture
def short_heartbeat_timeout(monkeypatch):
    monkeypatch.setattr(distributed, "HEARTBEAT_TIMEOUT", timedelta(seconds=2))


def test_ranks_wait_for_a_scan_longer_than_the_heartbeat_timeout(short_heartbeat_timeout):
    def scan_slowly():
        time.sleep(3)
        return "abc"

    assert run_ranks(lambda: "abc", scan_slowly) == [0, 0]


def test_every_rank_reports_which_rank_has_a_different_dataset():
    assert run_ranks(lambda: "abc", lambda: "abc", lambda: "def") == [2, 2, 2]
    for rank in range(3):
        assert "on rank 2 differ from those on rank 0" in Path(f"error{rank}.txt").read_text()


def test_a_killed_rank_ends_the_wait_after_the_heartbeat_timeout(short_heartbeat_timeout):
    assert run_ranks(lambda: "abc", kill_rank) == [1, -signal.SIGKILL]
    assert "heartbeat of rank 1 has stopped" in Path("error0.txt").read_text()


def test_a_rank_that_exits_ends_the_wait_immediately():
    assert run_ranks(lambda: "abc", exit_rank) == [1, 3]
    assert "heartbeat of rank 1 has stopped" in Path("error0.txt").read_text()


def test_killing_the_rank_that_hosts_the_store_ends_the_wait_immediately():
    assert run_ranks(kill_rank, lambda: "abc") == [-signal.SIGKILL, 1]
    assert "another rank has exited" in Path("error1.txt").read_text()
