"""Process-wide behavior of the command line: its exit status, its output and its import path."""

import io
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lit_vision.support.errors import RunError, SignalExit

IGNORED_WARNINGS = (
    ".*LeafSpec",
    "GPU available but not used",
    "Please use the new API settings",
    "SWA is currently only supported every epoch",  # about the per-step scheduler that SWA then replaces
)


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Convert an expected failure into SystemExit, with a message instead of a traceback."""
    try:
        yield
    except SignalExit as error:
        raise SystemExit(error.status) from None
    except RunError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.status) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


@contextmanager
def configure_process() -> Iterator[None]:
    """Make the working directory importable, and silence tips and warnings about deliberate choices."""
    from lightning.fabric.utilities.warnings import PossibleUserWarning  # here, so that --help is fast

    if (working_directory := str(Path.cwd())) not in sys.path:  # as under `python -m`
        sys.path.append(working_directory)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot encode must not end a run
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in ("lightning.pytorch", "lightning.fabric", "lightning"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("lightning.pytorch.profilers", "lightning.pytorch.callbacks.model_summary"):
        logging.getLogger(name).setLevel(logging.INFO)  # these log only on request
    logging.getLogger("PIL").setLevel(logging.CRITICAL)  # it logs what it then raises
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", "|".join(IGNORED_WARNINGS))
        warnings.filterwarnings("ignore", module="PIL")  # about large images and corrupt EXIF blocks
        yield
