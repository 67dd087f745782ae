"""A fork server for `python -m lit_vision`, which imports the libraries once instead of in every process.

Each forked process has its own arguments, environment, working directory, output and random state, receives
signals directly, and exits through the interpreter's normal shutdown. The `lit_vision` processes that it
starts (DDP ranks, the runs of a sweep) are forked by the same server.

Forked processes share the server's hash seed and import order. A test of those needs a fresh interpreter.
"""

import contextlib
import gc
import importlib
import logging
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Connection, Pipe

# Lightning starts its ranks with the second name.
COMMAND_PREFIXES = [[sys.executable, "-m", name] for name in ("lit_vision", "lit_vision.__main__")]
PRELOADED_MODULES = [
    "lit_vision.commands.fit",
    "matplotlib.backends.backend_agg",
    "matplotlib.backends.backend_svg",
    "pyarrow.dataset",
    "torch.utils.tensorboard",
]
# Variables with these prefixes are read at startup or on import, so changing them after a fork has no effect.
STARTUP_VARIABLE_PREFIXES = ("PYTHON", "OMP_", "HF_")


def get_startup_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(STARTUP_VARIABLE_PREFIXES)}


class ForkServerClient:
    """Requests processes from the server over `control_socket`."""

    def __init__(self, control_socket, environment):
        self.control_socket = control_socket
        self.startup_variables = get_startup_variables(environment)

    def can_fork(self, command, environment):
        return (
            list(command)[:3] in COMMAND_PREFIXES
            and get_startup_variables(environment) == self.startup_variables
        )

    def fork(self, command, environment, output_descriptors, process_group, output_pipe=None):
        """Start `command` with these stdout and stderr descriptors. `process_group` 0 creates a group."""
        connection, server_connection = Pipe()
        with server_connection:
            socket.send_fds(self.control_socket, [b"\0"], [server_connection.fileno(), *output_descriptors])
        arguments = [str(argument) for argument in command[3:]]
        connection.send((arguments, dict(environment), os.getcwd(), process_group))  # noqa: PTH109
        return ForkedProcess(command, connection, output_pipe)

    def fork_with_pipe(self, command, environment):
        """Start `command` in a new process group, with stdout and stderr captured for `communicate`."""
        read_descriptor, write_descriptor = os.pipe()
        output_pipe = os.fdopen(read_descriptor, "rb", buffering=0)
        try:
            return self.fork(command, environment, [write_descriptor] * 2, 0, output_pipe)
        finally:
            os.close(write_descriptor)


class ForkedProcess:
    """The subset of `subprocess.Popen` that the tests, Lightning's launcher and sweeps use."""

    def __init__(self, args, connection, output_pipe):
        self.args = args
        self.pid = connection.recv()
        self.returncode = None
        self._connection = connection
        self._output_pipe = output_pipe
        self._output = b""
        self._lock = threading.RLock()  # Lightning polls its ranks from a second thread

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.wait()

    def poll(self):
        with self._lock:
            if self.returncode is None and self._connection.poll():
                self.returncode = self._connection.recv()
        return self.returncode

    def wait(self, timeout=None):
        if self.returncode is None and not self._connection.poll(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def communicate(self, timeout=None):
        deadline = None if timeout is None else time.monotonic() + timeout
        while not self._output_pipe.closed:
            remaining_seconds = None if deadline is None else max(0, deadline - time.monotonic())
            if not select.select([self._output_pipe], [], [], remaining_seconds)[0]:
                raise subprocess.TimeoutExpired(self.args, timeout)
            if chunk := self._output_pipe.read(65536):
                self._output += chunk
            else:
                self._output_pipe.close()
        self.wait(timeout)
        return self._output.decode(), None

    def send_signal(self, signal_number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextlib.contextmanager
def run_fork_server(environment, working_directory):
    """Start a server, and yield its client."""
    client_socket, server_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
    descriptors = [server_socket.fileno(), client_socket.fileno()]
    server = subprocess.Popen(
        [sys.executable, "-m", __name__, *map(str, descriptors)],
        cwd=working_directory,
        env={"TORCH_CPP_LOG_LEVEL": "ERROR"} | environment,  # as `main` sets it before importing torch
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,  # forked processes inherit sys.stdout, which must not be seekable
        stderr=subprocess.STDOUT,
        pass_fds=descriptors,
    )
    with server, client_socket:
        server_socket.close()
        # Import warnings are rejected too, since no forked process would print them.
        if (first_line := server.stdout.readline()) != b"ready\n":
            server.kill()
            raise RuntimeError(
                f"the fork server did not start:\n{(first_line + server.stdout.read()).decode()}"
            )
        yield ForkServerClient(client_socket, environment)


def serve_requests(server_socket):
    """Fork for each request, until stdin is closed. Returns only in a forked process, with its arguments."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the supervisors
    while sys.stdin not in select.select([sys.stdin, server_socket], [], [])[0]:
        _, descriptors, _, _ = socket.recv_fds(server_socket, 1, 3)
        if os.fork() == 0:
            server_socket.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return fork_supervised(Connection(descriptors[0]), descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def fork_supervised(connection, output_descriptors):
    """Fork again. The parent reports the child's exit status; the child returns its arguments."""
    arguments, environment, working_directory, process_group = connection.recv()
    if pid := os.fork():
        for descriptor in output_descriptors:
            os.close(descriptor)
        with contextlib.suppress(BrokenPipeError):  # the client has exited
            connection.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)

    os.setpgid(0, process_group)
    for target, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *output_descriptors]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(working_directory)
    sys.path[0] = working_directory
    with connection:
        connection.send(os.getpid())
    return arguments


def reset_library_state():
    """Repeat what the libraries derive on import from the environment and from system entropy."""
    import numpy as np
    import torch
    from lightning.fabric.utilities.rank_zero import _get_rank, rank_zero_only

    rank_zero_only.rank = _get_rank() or 0
    torch.default_generator.seed()
    np.random.seed()


def redirect_subprocesses(client):
    """Make `subprocess.Popen` request `lit_vision` processes from the server."""

    class RedirectingPopen(subprocess.Popen):
        def __new__(cls, args, *positional, env=None, cwd=None, stdout=None, stderr=None, **options):
            environment = os.environ if env is None else env
            streams = [stdout or sys.__stdout__, stderr or sys.__stderr__]
            is_supported = not (positional or cwd or options or any(isinstance(s, int) for s in streams))
            if is_supported and client.can_fork(args, environment):
                return client.fork(args, environment, [stream.fileno() for stream in streams], os.getpgrp())
            return super().__new__(cls)

    subprocess.Popen = RedirectingPopen


def main():
    server_socket, client_socket = (socket.socket(fileno=int(argument)) for argument in sys.argv[1:])
    client_socket.set_inheritable(False)
    redirect_subprocesses(ForkServerClient(client_socket, os.environ))
    # triton is only for GPUs, which tests hide. With frozen objects, its bindings report leaks at exit.
    sys.modules["triton"] = None
    logging.getLogger("torch.utils.flop_counter").disabled = True  # it warns that triton is missing
    for module_name in PRELOADED_MODULES:
        importlib.import_module(module_name)
    gc.freeze()  # a collection in a forked process would copy every page that holds an object
    print("ready", flush=True)

    sys.argv[1:] = serve_requests(server_socket)
    reset_library_state()
    runpy.run_module("lit_vision", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
