"""Console messages and progress bars. Only rank 0 prints."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_only
from rich import progress

# Control characters and surrogate escapes, both of which can occur in file names.
UNPRINTABLE_PATTERN = "[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"


def is_rank_zero() -> bool:
    """Return whether the launcher's environment makes this process rank 0. No Trainer is required."""
    return getattr(rank_zero_only, "rank", 0) == 0


@rank_zero_only
def log_info(text: str = "", *, topic: str = "") -> None:
    """Print `text`, with `topic` in a left column and unprintable characters escaped."""
    with suppress(BrokenPipeError):  # Ctrl-C also terminates a `tee`, and the run must still be saved.
        line = f"{topic:<13} {text}" if topic else text
        print(re.sub(UNPRINTABLE_PATTERN, lambda match: ascii(match[0])[1:-1], line), flush=True)


def log_warning(*messages: str) -> None:
    """Print each message on its own line under the topic "Warning"."""
    for message in messages:
        log_info(message, topic="Warning")


def log_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows` as right-aligned columns, with the keys of the first row as the header."""
    columns = [[name, *(str(row[name]) for row in rows)] for name in rows[0]]
    aligned_columns = [[cell.rjust(max(map(len, column))) for cell in column] for column in columns]
    for cells in zip(*aligned_columns, strict=True):
        log_info("  ".join(cells).rstrip())


def create_progress_bar() -> progress.Progress:
    """Create a transient progress bar with the remaining time. It is disabled unless stdout is a TTY."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        "left",
        refresh_per_second=2,
        transient=True,
        disable=not sys.stdout.isatty() or not is_rank_zero(),
    )


def track_progress[Item](items: Iterable[Item], description: str, total: int | None) -> Generator[Item]:
    """Yield `items` while displaying a progress bar."""
    with create_progress_bar() as bar:
        yield from bar.track(items, total, description=description)


def write_from_signal_handler(text: str, leaving: bool = False) -> None:
    """Write `text` to stderr unbuffered, since the signal may have interrupted a `print`.

    Set `leaving` if the process is about to exit, to restore the cursor that a progress bar hides.
    """
    show_cursor = "\x1b[?25h" if leaving and os.isatty(2) else ""
    if is_rank_zero():
        with suppress(OSError):  # The same Ctrl-C may have terminated the pipe's reader.
            os.write(2, f"\n{text}\n{show_cursor}".encode())


def format_command(module: str, *arguments: object) -> str:
    return format_python_command("-m", module, *arguments)


def format_python_command(*arguments: object) -> str:
    """Return a `python` command line that works whether or not this virtual environment is active."""
    python = Path(sys.executable)
    if shutil.which(python.name) == sys.executable:
        python = Path(python.name)
    elif python.parent.is_relative_to(Path.cwd()) and python.parent != Path.cwd():
        python = python.relative_to(Path.cwd())
    return shell_join(python, *arguments)


def shell_join(*arguments: object) -> str:
    """Join `arguments` into a command line, quoted for this platform's shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)(
        [str(argument) for argument in arguments]
    )
