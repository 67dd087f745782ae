"""Atomic writing of command outputs. A file is replaced only if its hash is in the output manifest."""

import csv
import hashlib
import io
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from lit_vision.support.errors import InputError, require
from lit_vision.support.files import encode_utf8
from lit_vision.support.output_manifest import OutputManifest

RUN_CONFIG_HEADER = "# The settings of a lit_vision run."  # Identifies existing runs: never reword it.
RUN_FILES = {
    "config.yaml",
    "metrics.csv",
    "metrics.latest.csv",
    "summary.json",
    "evidence.json",
    "outcomes.npz",
    "fit.log",
    "report.html",
    "samples",
    "checkpoints",
}
HEAT_MAP = re.compile(r".+\.\w+\.(attention|rollout|gradcam)\.png")
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def is_run_directory(directory: Path) -> bool:
    """Return whether `directory` contains a config.yaml that `fit` wrote."""
    config_path = directory / "config.yaml"
    return config_path.is_file() and read_file_header(config_path).startswith(RUN_CONFIG_HEADER.encode())


def read_file_header(path: Path) -> bytes:
    """Return the first 4 KiB of `path`."""
    with path.open("rb") as file:
        return file.read(4096)


class OutputWriter:
    """Writes the output files of one command invocation, and records their hashes in the output manifest.

    Args:
        command: The name under which files are recorded. Files recorded under other names are not replaced.
        overwrite: Also replace an unrecorded file, unless it changes after this writer first checks it.
        data_sources: Values of `data.source` in use. These files are never replaced, even with `overwrite`.
    """

    def __init__(self, command: str, overwrite: bool = False, data_sources: Iterable[str] = ()) -> None:
        self.command = command
        self.overwrite = overwrite
        self.data_sources = [Path(source).expanduser() for source in data_sources if source]
        self._manifests: dict[Path, OutputManifest] = {}
        self._initial_hashes: dict[Path, str | None] = {}

    def require_replaceable(self, *paths: Path) -> None:
        """Raise `InputError` unless each path is absent or replaceable. Call this before any slow work."""
        for path in paths:
            with translate_write_errors(path):
                self._require_valid_target(path)
                require(
                    self._is_replaceable(path),
                    f"{path} exists and was edited or not written by this command; "
                    "choose another --output, or add --overwrite true",
                )

    @contextmanager
    def open_file(self, path: Path) -> Iterator[BinaryIO]:
        """Open a temporary file that atomically replaces `path` on success. The last writer wins."""
        self.require_replaceable(path)
        temporary_path = path.with_name(f".{secrets.token_hex(8)}.partial")
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with temporary_path.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                self._commit_file(temporary_path, path)
            finally:
                temporary_path.unlink(missing_ok=True)

    def write_text(self, path: Path, text: str) -> None:
        with self.open_file(path) as file:
            file.write(encode_utf8(text))

    def write_csv(self, path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        """Stream `rows` to `path`. Strings are quoted, and escaped if a spreadsheet would evaluate them."""
        with self.open_file(path) as file:
            text_file = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
            csv.writer(text_file).writerow(map(_escape_formula, header))
            row_writer = csv.writer(text_file, quoting=csv.QUOTE_NONNUMERIC)
            row_writer.writerows(map(_escape_formula, row) for row in rows)
            text_file.detach()

    @contextmanager
    def stage_directory(self, directory: Path) -> Iterator[Path]:
        """Yield a temporary directory, and move its files into `directory` once all of them are written."""
        with translate_write_errors(directory):
            directory.parent.mkdir(parents=True, exist_ok=True)
            parent = directory if directory.is_dir() else directory.parent
            with TemporaryDirectory(prefix=".partial", dir=parent) as staging_directory:
                yield Path(staging_directory)
                staged_paths = sorted(Path(staging_directory).iterdir())
                self.require_replaceable(*(directory / path.name for path in staged_paths))
                directory.mkdir(exist_ok=True)
                for path in staged_paths:
                    self._commit_file(path, directory / path.name)

    def _require_valid_target(self, path: Path) -> None:
        if not path.exists():
            return
        require(not path.is_dir(), f"--output {path} is a directory; name a file")
        require(path.is_file(), f"--output {path} is not a regular file")
        require(
            not any(source.exists() and path.samefile(source) for source in self.data_sources),
            f"{path} is the input data or the data that the model was trained on; choose another --output",
        )

    def _is_replaceable(self, path: Path) -> bool:
        file_hash = _hash_file(path) if path.exists() and path.stat().st_size else None
        if self.overwrite and self._initial_hashes.setdefault(path, file_hash) == file_hash:
            return True
        return file_hash is None or self._get_manifest(path).has_entry(file_hash, self.command, path.name)

    def _commit_file(self, temporary_path: Path, path: Path) -> None:
        """Rename `temporary_path` to `path`. If `path` was edited meanwhile, keep both and raise."""
        # Record before renaming: after a crash at any point, both the old and the new content have an entry.
        self._get_manifest(path).add_entry(_hash_file(temporary_path), self.command, path.name)
        if not self._is_replaceable(path):
            fallback_path = path.with_name(f"new_{secrets.token_hex(4)}_{path.name}")
            temporary_path.replace(fallback_path)
            raise InputError(
                f"{path} changed while this command was running and was not replaced; "
                f"the new output is {fallback_path}"
            )
        temporary_path.replace(path)

    def _get_manifest(self, path: Path) -> OutputManifest:
        if path.parent not in self._manifests:
            self._manifests[path.parent] = OutputManifest(path.parent)
        return self._manifests[path.parent]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror or error}; choose another --output"
        ) from error


def looks_like_formula(text: str) -> bool:
    """Return whether a spreadsheet could evaluate `text` as a formula."""
    return text.lstrip(" ").startswith(FORMULA_PREFIXES)


def escape_csv_path(path: str) -> str:
    """Prefix `path` with `./` if it looks like a formula. Unlike an apostrophe, this keeps it valid."""
    return os.curdir + os.sep + path if looks_like_formula(path) else path


def _escape_formula(field: object) -> object:
    return f"'{field}" if isinstance(field, str) and looks_like_formula(field) else field
