"""The directory that contains the config, logs, checkpoints and results of one run."""

import itertools
import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import yaml
from filelock import FileLock, Timeout

from lit_vision.support.console import is_rank_zero, log_info
from lit_vision.support.errors import InputError
from lit_vision.support.files import hash_values, write_text
from lit_vision.support.outputs import RUN_CONFIG_HEADER, is_run_directory
from lit_vision.training.provenance import CodeVersions, diff_code_versions

LOCK_TIMEOUT_SECONDS = 6  # the loader workers of a killed run can hold its lock for up to 5 seconds


class RunDirectory:
    """The paths of a run's files, and access to its lock and metadata."""

    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path = path
        self.is_new = is_new or not path.exists()
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.csv"
        self.summary = path / "summary.json"
        self.report_data = path / "evidence.json"
        self.predictions = path / "outcomes.npz"
        self.report = path / "report.html"
        self.log = path / "fit.log"  # only if a sweep launched the run
        self.code_hashes = path / ".code"
        self.code_versions = path / ".code.json"
        self.lock = path / ".lock"
        self.samples = path / "samples"
        self.best_checkpoint = path / "checkpoints" / "best.ckpt"
        self.last_checkpoint = path / "checkpoints" / "last.ckpt"
        self.results = (self.summary, self.report_data, self.predictions, self.report)

    @classmethod
    def create(cls, parent: Path) -> Self:
        """Create a directory in `parent`, named by the current time, with a suffix if that name exists."""
        timestamp = time.strftime("%Y-%m-%d_%H-%M-%S")
        for attempt in itertools.count(1):
            path = parent / (timestamp if attempt == 1 else f"{timestamp}_{attempt}")
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError:
                continue
            except OSError as error:
                raise _build_write_error(path, error) from error
        return cls(path, is_new=True)

    def is_run_directory(self) -> bool:
        return is_run_directory(self.path)

    @contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock the directory against other runs. The OS releases the lock if this process dies.

        A new directory is removed if the run fails before it starts, or its input is invalid, and it has
        no checkpoints.
        """
        if not is_rank_zero():
            yield
            return
        output_paths = (
            self.config,
            self.metrics,
            *self.results,
            self.samples,
            self.best_checkpoint,
            self.last_checkpoint,
        )
        existing_paths = [path for path in output_paths if path.exists()]
        if existing_paths and not self.is_run_directory():
            raise InputError(f"{existing_paths[0]} is not from a lit_vision run; choose another --run_dir")
        lock = FileLock(self.lock)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=LOCK_TIMEOUT_SECONDS)
        except Timeout as error:
            raise InputError(
                f"another run is using {self.path}; stop it, or choose another --run_dir"
            ) from error
        except OSError as error:
            raise _build_write_error(self.path, error) from error
        try:
            yield
        except BaseException as error:
            failed_to_start = isinstance(error, InputError) or not self.config.exists()
            if self.is_new and failed_to_start and not self.best_checkpoint.parent.exists():
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        finally:
            lock.release()

    def read_settings(self) -> dict[str, Any]:
        """Read config.yaml without importing the classes that it names.

        `yaml.safe_load` suffices, because `yaml.safe_dump` wrote the numbers.
        """
        try:
            return yaml.safe_load(self.config.read_bytes())
        except yaml.YAMLError as error:
            raise InputError(
                f"{self.config} has been edited, and is no longer valid YAML: {error}"
            ) from error

    def read_code_hashes(self) -> list[str]:
        """Return the hash of each version of the code that has trained this run."""
        return self.code_hashes.read_text(encoding="utf-8").split() if self.code_hashes.exists() else []

    def find_code_changes(self, code: CodeVersions) -> list[str]:
        """Return the files and libraries in which `code` differs from any version that trained this run."""
        if not self.code_versions.exists():  # format 1 stored only the combined hash
            return ["the code"]
        versions = json.loads(self.code_versions.read_bytes())
        return list(dict.fromkeys(name for version in versions for name in diff_code_versions(version, code)))

    def write_metadata(self, settings: dict[str, Any], code: CodeVersions) -> None:
        """Write the settings and code versions, and delete the stale results of a run that is extended."""
        try:
            self._record_code_versions(code)
            header = f"{RUN_CONFIG_HEADER} `fit --config` on this file repeats it in a new directory.\n"
            write_text(self.config, header + yaml.safe_dump(settings, sort_keys=False))
            for path in self.results:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise _build_write_error(self.path, error) from error

    def _record_code_versions(self, code: CodeVersions) -> None:
        code_hash = hash_values(code)
        previous_hashes = self.read_code_hashes() if self.last_checkpoint.exists() else []
        if previous_hashes and previous_hashes[-1] != code_hash:
            log_info("the code, or a library's version", topic="Changed")
        if not previous_hashes or self.code_versions.exists():
            previous_versions = json.loads(self.code_versions.read_bytes()) if previous_hashes else []
            other_versions = [version for version in previous_versions if version != code]
            write_text(self.code_versions, json.dumps([*other_versions, code]))
        write_text(self.code_hashes, "\n".join(dict.fromkeys([*previous_hashes, code_hash])))


def _build_write_error(path: Path, error: OSError) -> InputError:
    return InputError(f"cannot write to {path}: {error.strerror}; choose another --run_dir")
