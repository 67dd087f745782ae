"""Launches the unfinished runs of a sweep or cross-validation, each in its own subprocess and directory."""

import json
import signal
import subprocess
import sys
from datetime import timedelta
from typing import Any

from filelock import FileLock

from lit_vision.experiments.sweep_grid import SweepRun
from lit_vision.reporting.run_record import find_task_class
from lit_vision.support.console import log_info, log_warning, track_progress
from lit_vision.support.errors import RunError, SignalExit, format_list, require, require_range
from lit_vision.support.outputs import translate_write_errors
from lit_vision.training.provenance import diff_code_versions
from lit_vision.training.signals import STOP_SIGNALS


def launch_runs(runs: list[SweepRun], index: int | None, environment: dict[str, str]) -> list[SweepRun]:
    """Train the unfinished runs in sequence, or only `runs[index]`, and return those that failed."""
    require_range(0, len(runs) - 1, index=index)
    pending_runs = [
        (run_index, run)
        for run_index, run in enumerate(runs)
        if index in (None, run_index) and not run.is_finished
    ]
    if pending_runs:
        _, first_run = pending_runs[0]
        log_info(f"each run writes to its own fit.log, such as {first_run.directory.log}", topic="Logs")
    failed_runs = []
    printed_warnings: set[str] = set()
    for run_index, run in track_progress(pending_runs, "Training", len(pending_runs)):
        topic = f"Run {run_index}"
        if _launch_run(run, environment):
            summary = json.loads(run.directory.summary.read_bytes())
            log_info(f"{run.directory.path}: {_format_result(summary)}", topic=topic)
            log_warning(*(warning for warning in summary["warnings"] if warning not in printed_warnings))
            printed_warnings.update(summary["warnings"])
        else:
            last_lines = run.directory.log.read_text(encoding="utf-8", errors="replace").splitlines()[-3:]
            log_info("\n  ".join([f"{run.directory.path} failed:", *last_lines]), topic=topic)
            failed_runs.append(run)
    return failed_runs


def require_no_failure(failed_runs: list[SweepRun], run_count: int) -> None:
    """Raise `RunError` with the log paths of `failed_runs`, if there are any."""
    if failed_runs:
        log_paths = format_list(run.directory.log for run in failed_runs)
        raise RunError(
            f"{len(failed_runs)} of {run_count} runs failed; see {log_paths}\nRepeat the command to retry"
        )


def _format_result(summary: dict[str, Any]) -> str:
    val_metrics = summary["val"]
    result = f"val {val_metrics[find_task_class(val_metrics).primary_metric]:.1%}" if val_metrics else "done"
    return f"{result} in {timedelta(seconds=round(summary['seconds']))}"


def _launch_run(run: SweepRun, environment: dict[str, str]) -> bool:
    """Train `run` unless another process has finished it, and return whether it succeeded."""
    code_changes = format_list(diff_code_versions(run.code, run.config.get_code_versions()))
    require(
        not code_changes,
        f"the code has changed since this command started: {code_changes}; repeat the command to resume",
    )
    with translate_write_errors(run.directory.path):
        run.directory.path.mkdir(parents=True, exist_ok=True)
        # Wait for any process that is training this run: another job, or the orphan of a killed sweep.
        with FileLock(run.directory.lock):
            if run.is_finished:
                return True
        run.directory.log.touch()
    return _run_fit_subprocess(run, environment) == 0


def _run_fit_subprocess(run: SweepRun, environment: dict[str, str]) -> int:
    """Run `fit` and return its exit status. Forward stop signals, so that it saves a checkpoint first."""
    received_signals = []
    command = [sys.executable, "-m", "lit_vision", "fit", *run.argv]
    with (
        run.directory.log.open("ab") as log_file,
        subprocess.Popen(command, env=environment, stdout=log_file, stderr=log_file) as process,
    ):

        def forward_signal(signal_number: int, frame: object) -> None:
            received_signals.append(signal_number)
            process.terminate()  # Send SIGTERM: a second SIGINT would make `fit` exit without saving.

        previous_handlers = {
            signal_number: signal.signal(signal_number, forward_signal) for signal_number in STOP_SIGNALS
        }
        process.wait()
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
    if received_signals:
        log_info("Repeat the command to resume.")
        raise SignalExit(received_signals[0])
    return process.returncode
