"""Signal handling and process exit.

During training, SIGTERM and SIGINT only set a flag, which is checked between optimizer steps.
"""

import atexit
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

import torch
from lightning import Trainer

from lit_vision.support.console import write_from_signal_handler
from lit_vision.support.errors import SignalExit
from lit_vision.support.lightning_compat import disable_signal_handlers
from lit_vision.training.distributed import terminate_subprocesses

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class LocalSignalExit(SignalExit):
    """Raised directly by the signal handler, so the other ranks may still be running."""


class StopSignals:
    """Records a request to stop.

    Attributes:
        received: The number of the last signal, or 0 if there has been none.
        defer_exit: If True, the handler only sets `received`, because there is progress to save or the ranks
            must stop together. If False, it raises `SignalExit`.
    """

    def __init__(self) -> None:
        self.received = 0
        self.defer_exit = False

    @contextmanager
    def install_handlers(self, trainer: Trainer) -> Iterator[None]:
        """Replace Lightning's handlers for SIGINT and SIGTERM within the context."""

        def handle_signal(signal_number: int, frame: FrameType | None) -> None:
            if self.received and signal_number == signal.SIGINT:
                write_from_signal_handler("Exited without saving.", leaving=True)
                terminate_subprocesses(trainer, timeout_seconds=0)
                os._exit(128 + signal.SIGINT)
            self.received = signal_number
            if not self.defer_exit:
                raise LocalSignalExit(signal_number)
            write_from_signal_handler("Saving after this step. Press Ctrl-C again to exit immediately.")

        disable_signal_handlers(trainer)
        atexit.register(_kill_loader_workers)
        previous_handlers = {number: signal.signal(number, handle_signal) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)


def ignore_signals(worker_id: int) -> None:
    """Initialize a loader worker so that a signal to the process group cannot kill it before the save."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)


def register_immediate_exit(status: int) -> None:
    """Make a failed rank exit with `status` as soon as its error is printed. A single process is unaffected.

    Lightning's exit handler calls `destroy_process_group`, which with NCCL blocks until the timeout if the
    other ranks are waiting in a collective. Exit handlers run in reverse order, so this one precedes it.
    """
    if torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        atexit.register(_exit_immediately, status)


def _exit_immediately(status: int) -> None:
    _kill_loader_workers()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):  # the reader of a pipe may have exited
            stream.flush()
    os._exit(status)


def _kill_loader_workers() -> None:
    """Kill the remaining workers. At exit, Python would send them SIGTERM, which they ignore, and hang."""
    for worker in multiprocessing.active_children():
        if hasattr(signal, "SIGCHLD"):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # otherwise torch reports the kill as an error
        worker.kill()
