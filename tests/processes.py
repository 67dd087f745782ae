"""Real `lit_vision` processes, and a callback that injects faults or records state at a given step."""

import atexit
import contextlib
import json
import multiprocessing
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import torch
from lightning import Callback

from tests.fork_server import run_fork_server
from tests.samples import PROJECT_ROOT

FAULT_INJECTOR_ARGS = ["--trainer.callbacks+=tests.processes.FaultInjector"]
TIMEOUT_SECONDS = 240
PROCESS_ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONFAULTHANDLER": "1",
    "PYTHONPATH": str(PROJECT_ROOT),
}


class FaultInjector(Callback):
    """Reads its faults from the environment, so that a run's config is the same with and without them."""

    def on_fit_start(self, trainer, model):
        if "watch_threads" in read_faults():
            atexit.register(record_threads, "exit", trainer.global_rank)

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        faults = read_faults()
        if "record" in faults and trainer.global_step == 0:
            dropout_mask = torch.nn.functional.dropout(torch.ones(64)).tolist()
            Path(f"draw{trainer.global_rank}.json").write_text(json.dumps(dropout_mask))
        is_first_micro_batch = batch_idx % trainer.accumulate_grad_batches == 0
        if (
            trainer.global_step == faults.get("step")
            and trainer.global_rank == faults.get("rank", 0)
            and is_first_micro_batch
        ):
            inject_faults(trainer, faults)

    def on_train_end(self, trainer, model):
        if "watch_threads" in read_faults():
            record_threads("training", trainer.global_rank)


def read_faults():
    return json.loads(os.environ.get("FAULT_INJECTION", "{}"))


def inject_faults(trainer, faults):
    if "remove" in faults:
        shutil.rmtree(faults["remove"])
    if "kill_worker" in faults:
        for worker in multiprocessing.active_children():
            worker.kill()
        time.sleep(TIMEOUT_SECONDS)  # torch's SIGCHLD handler interrupts this with an exception
    if "wait_for_signal" in faults:
        Path("waiting").touch()
        (last_checkpoint,) = (callback for callback in trainer.callbacks if hasattr(callback, "signals"))
        while not last_checkpoint.signals.received:
            time.sleep(0.1)
    for signal_name in faults.get("signals", ()):
        os.kill(0 if faults.get("group") else os.getpid(), signal.Signals[signal_name])


def record_threads(stage, rank):
    """Write one file per rank, because the lines that two ranks print can interleave."""
    thread_names = ""
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has just exited
            thread_names += path.read_text()
    state = {"gloo": "gloo" in thread_names, "workers": len(multiprocessing.active_children())}
    Path(f"{stage}{rank}.json").write_text(json.dumps(state))


@cache
def get_fork_server():
    """Start the fork server on first use, and stop it when this interpreter exits."""
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(run_fork_server(os.environ | PROCESS_ENVIRONMENT, PROJECT_ROOT))


def start_process(*argv, inside=(), launcher=(), environment=None, fresh_interpreter=False, **faults):
    """Start `python -m lit_vision *argv` in a new process group.

    Args:
        argv: The subcommand and its flags.
        inside: A command that wraps the interpreter, such as `ip netns exec NAME`.
        launcher: Interpreter arguments before `-m lit_vision`, such as `-m torch.distributed.run`.
        environment: Variables to add to this process's.
        fresh_interpreter: Whether to bypass the fork server, for a test of imports or of the hash seed.
        faults: What `FaultInjector` does, and at which `step` and `rank`.
    """
    command = [*inside, sys.executable, *map(str, launcher), "-m", "lit_vision", *map(str, argv)]
    overrides = {"FAULT_INJECTION": json.dumps(faults)} | (environment or {})
    environment = os.environ | PROCESS_ENVIRONMENT | overrides
    # Only Linux supports forking after these libraries are imported.
    if sys.platform == "linux" and not (fresh_interpreter or inside or launcher):
        server = get_fork_server()
        if server.can_fork(command, environment):
            return server.fork_with_pipe(command, environment)
    return subprocess.Popen(
        command,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def wait_for_process(process, status=0):
    """Wait for `process` and its descendants, check its exit status, and return its output."""
    try:
        output = process.communicate(timeout=TIMEOUT_SECONDS)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGABRT)  # faulthandler prints the stack of each thread
        time.sleep(1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        raise AssertionError(f"timeout after {TIMEOUT_SECONDS} s:\n{process.communicate()[0]}") from None
    assert process.returncode == status, output
    assert status < 0 or "Traceback" not in output, output
    return output


def run_process(*argv, status=0, **options):
    return wait_for_process(start_process(*argv, **options), status)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
