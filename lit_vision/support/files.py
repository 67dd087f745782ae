"""Atomic file writes, the on-disk cache, and the hashes that key it."""

import hashlib
import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from lit_vision.support.errors import InputError

READ_ERRORS = (OSError, EOFError, ValueError)  # Raised when reading a missing or truncated file.


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary sibling that replaces `path` on success. A crash or full disk leaves `path` intact.

    The temporary name is fixed, so the caller must be the only writer of `path`.
    """
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def encode_utf8(text: str) -> bytes:
    """Encode `text`, backslash-escaping the surrogates that represent non-UTF-8 bytes in file names."""
    return text.encode("utf-8", "backslashreplace")


def escape_invalid_bytes(text: str) -> str:
    """Return the file name `text` with its non-UTF-8 bytes backslash-escaped."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")


def sanitize_filename(label: str) -> str:
    """Convert `label` to at most 40 word characters, for use in a file name."""
    return re.sub(r"\W+", "_", label)[:40]


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8."""
    with open_atomic(path) as file:
        file.write(encode_utf8(text))


def get_cache_directory() -> Path:
    """Return `$LIT_VISION_CACHE`, or by default `lit_vision` in the XDG cache directory."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lit_vision"
    return Path(os.environ.get("LIT_VISION_CACHE") or default_directory).expanduser().absolute()


@contextmanager
def lock_cache_entry(name: str) -> Iterator[Path]:
    """Yield the path of cache entry `name`, locked so that one process builds it while the others wait."""
    path = get_cache_directory() / name
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            yield path
    except OSError as error:
        raise InputError(
            f"cannot build {path}: {error}; set LIT_VISION_CACHE to a writable directory with free space"
        ) from error


def load_cached[Content](
    name: str, write: Callable[[BinaryIO], object], read: Callable[[Path], Content]
) -> Content:
    """Return `read(path)` for cache entry `name`, first building it with `write` if missing or corrupt."""
    with lock_cache_entry(name) as path:
        with suppress(*READ_ERRORS):
            return read(path)
        with open_atomic(path) as file:
            write(file)
        try:
            return read(path)
        except ValueError as error:
            raise InputError(f"cannot build {path}: {error}") from error


def hash_source_files(*definitions: Callable) -> str:
    """Return a hash of the source files that contain these functions and classes."""
    return hash_values([Path(inspect.getfile(definition)).read_bytes() for definition in definitions])


def hash_bytes(content: bytes) -> int:
    """Return the first 64 bits of the SHA-256 hash of `content`, as a signed integer."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)


def hash_values(*values: object) -> str:
    """Return a 16-digit hexadecimal hash of `values`, which must have a stable `repr`."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def hash_file_stat(path: Path | str) -> int:
    """Return a hash of the file's path, size and timestamps, which detects changes without reading it."""
    try:
        file_stat = os.stat(path)  # noqa: PTH116 (constructing a Path is too slow for a million files)
    except OSError:
        return hash_bytes(os.fsencode(path))  # The code that opens the file reports the error.
    return hash_bytes(
        b"%a %d %d %d" % (path, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns)
    )
