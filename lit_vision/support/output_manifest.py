"""The record of the output files that commands have written to a directory."""

import json
import os
from contextlib import suppress
from pathlib import Path

from lit_vision.support.console import log_warning

MANIFEST_NAME = ".lit_vision_outputs"  # Dataset scans ignore hidden files.


class OutputManifest:
    """An append-only log with one line per written file: its SHA-256 hash, the command, and the file name.

    Names are relative, so the manifest remains valid when its directory is copied or moved. Entries are never
    removed, so concurrent commands need no lock: whichever file is renamed into place last has an entry.
    A missing or corrupt entry can only make a command ask for `--overwrite true`.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / MANIFEST_NAME
        self._entries: set[bytes] = set()
        self._read_offset = 0
        self._has_warned = False

    def has_entry(self, file_hash: str, command: str, file_name: str) -> bool:
        """Return whether `command` has written `file_name` with the hash `file_hash`."""
        self._read_new_entries()
        return _format_entry(file_hash, command, file_name) in self._entries

    def add_entry(self, file_hash: str, command: str, file_name: str) -> None:
        """Append an entry. An I/O error is only a warning, since another user may own the manifest."""
        if self.has_entry(file_hash, command, file_name):
            return
        try:
            with open(self.path, "ab", opener=_open_without_following_symlink) as file:
                # The leading newline terminates any entry that a crash truncated.
                file.write(b"\n" + _format_entry(file_hash, command, file_name))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            if not self._has_warned:
                log_warning(
                    f"cannot write {self.path}: {error.strerror}; "
                    f"replacing {file_name} later will require --overwrite true"
                )
            self._has_warned = True

    def _read_new_entries(self) -> None:
        """Read only what was appended since the last call, so that N outputs take O(N) time."""
        with suppress(OSError), open(self.path, "rb", opener=_open_without_following_symlink) as file:
            file.seek(self._read_offset)
            content = file.read()
            self._entries.update(content.splitlines())
            # Another process may still be writing the last line, so the next call reads it again.
            self._read_offset += content.rfind(b"\n") + 1


def _format_entry(file_hash: str, command: str, file_name: str) -> bytes:
    return f"{file_hash} {command} {json.dumps(file_name)}".encode()


def _open_without_following_symlink(path: str, flags: int) -> int:
    """Open `path` unless it is a symbolic link, whose target could be any of the user's files."""
    return os.open(path, flags | getattr(os, "O_NOFOLLOW", 0), 0o666)  # Windows lacks O_NOFOLLOW.
