"""The built-in CSV and TensorBoard loggers. Both write to the run directory, and continue across resumes."""

import csv
import io
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch.loggers import CometLogger, Logger, MLFlowLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from lit_vision.support.console import log_warning
from lit_vision.support.errors import InputError
from lit_vision.support.files import write_text

TRAINER_METRICS = ("lr", "grad_norm", "images_per_second")


def get_fallback_path(path: Path) -> Path:
    """Return the file that receives the rows while a spreadsheet on Windows has metrics.csv locked."""
    return path.with_suffix(".latest.csv")


def read_rows(path: Path) -> dict[int, dict[str, str]]:
    """Return the rows of a metrics.csv, by step."""
    if get_fallback_path(path).exists():
        path = get_fallback_path(path)
    if not path.exists():
        return {}
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["step"]]
        for row in rows:
            for field in filter(None, row.values()):
                float(field)
        return {int(row["step"]): row for row in rows}
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has been edited, and cannot be parsed; move it elsewhere") from error


class RunLogger(Logger):
    """A built-in logger, which keeps the evaluations after training apart from the training curves."""

    prefix: str | None = None

    @contextmanager
    def use_prefix(self, prefix: str) -> Iterator[None]:
        self.prefix = prefix
        try:
            yield
        finally:
            self.prefix = None

    def add_prefix(self, name: str) -> str:
        """Rename a metric, since the last validation may have logged the same name at the same step."""
        if not self.prefix or name.startswith((self.prefix, "epoch")):
            return name
        return f"{self.prefix}/{name.removeprefix('val/')}"


@contextmanager
def log_separately(loggers: list[Logger], prefix: str) -> Iterator[None]:
    """Make the built-in loggers write all metrics under `prefix`."""
    with ExitStack() as stack:
        for logger in loggers:
            if isinstance(logger, RunLogger):
                stack.enter_context(logger.use_prefix(prefix))
        yield


class RunCSVLogger(RunLogger):
    """Writes one row for each step. Lightning's CSVLogger erases the earlier rows when a run resumes."""

    name = "csv"
    version = ""

    def __init__(self, path: Path, resumed_step: int | None) -> None:
        super().__init__()
        self.path = path
        self.rows: dict[int, dict[str, Any]] = {}
        if resumed_step is not None:
            self.rows = {step: row for step, row in read_rows(path).items() if step <= resumed_step}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = self.rows.setdefault(step or 0, {"step": step or 0})
        for name, value in metrics.items():
            row[self.add_prefix(name)] = f"{value:.7g}"

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml has them."""

    @rank_zero_only
    def flush(self) -> None:
        buffer = io.StringIO()
        writer = csv.DictWriter(
            buffer, list(dict.fromkeys(name for row in self.rows.values() for name in row))
        )
        writer.writeheader()
        writer.writerows(row for _, row in sorted(self.rows.items()))
        try:
            write_text(self.path, buffer.getvalue())
        except OSError:
            write_text(get_fallback_path(self.path), buffer.getvalue())
            raise
        get_fallback_path(self.path).unlink(missing_ok=True)

    def finalize(self, status: str) -> None:
        if self.rows:
            self.flush()


class RunTensorBoardLogger(TensorBoardLogger, RunLogger):
    def __init__(self, directory: Path, resumed_step: int | None) -> None:
        self.last_steps: dict[str, int | None] = {}  # by metric name
        # purge_step hides what was logged after the checkpoint that this run resumes from.
        purge_step = 0 if resumed_step is None else resumed_step + 1
        super().__init__(
            directory, name="", version="", default_hp_metric=False, purge_step=purge_step, flush_secs=10
        )

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Log the curves under tags that leave train/ and val/ first in TensorBoard's alphabetical order."""
        if self.prefix == "test":
            return
        for logged_name, value in metrics.items():
            name = self.add_prefix(logged_name)
            if name != "epoch" and not name.endswith("/count") and self.last_steps.get(name) != step:
                self.last_steps[name] = step
                super().log_metrics({f"vitals/{name}" if name in TRAINER_METRICS else name: value}, step)

    def save(self) -> None:
        """Do nothing. Lightning calls this for every row, and the writer flushes on its own thread."""

    @rank_zero_only
    def flush(self) -> None:
        self.experiment.flush()


@rank_zero_only
def log_image(loggers: list[Logger], tag: str, image: np.ndarray, step: int) -> None:
    """Send a (height, width, 3) uint8 image to each logger that takes images."""
    for logger in loggers:
        with _warn_on_io_error(logger):
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.add_image(tag, image, step, dataformats="HWC")
            elif isinstance(logger, MLFlowLogger):
                logger.experiment.log_image(logger.run_id, image, key=tag.replace("/", "_"), step=step)
            elif isinstance(logger, CometLogger):
                logger.experiment.log_image(image, name=tag, step=step)
            elif hasattr(logger, "log_image"):  # with the signature of WandbLogger's
                logger.log_image(tag, [image], step=step)


def suppress_io_errors(logger: Logger) -> None:
    """Turn the logger's write errors into one warning, so that they cost neither a checkpoint nor the run."""
    for name in ("log_metrics", "log_hyperparams", "save", "flush", "finalize"):
        if hasattr(logger, name):
            setattr(logger, name, _warn_on_io_error(logger)(getattr(logger, name)))


@contextmanager
def _warn_on_io_error(logger: Logger) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error  # TensorBoardLogger wraps it
        if not isinstance(cause, OSError):
            raise
        if not vars(logger).get("_has_warned"):
            log_warning(f"cannot write a log ({cause}); training continues")
        vars(logger)["_has_warned"] = True
