"""The versions of the code and libraries that trained a run."""

import ast
import platform
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from lit_vision.support.files import hash_values

PACKAGE_DIRECTORY = Path(__file__).parents[1]
PROJECT_DIRECTORY = PACKAGE_DIRECTORY.parent
LIBRARIES = ("lit-vision", "torch", "torchvision", "lightning", "torchmetrics", "timm", "pillow", "numpy")
IMPORT_PATTERN = re.compile(rb"^\s*(?:from (\w+)|import ([\w., ]+))", re.MULTILINE)

CodeVersions = dict[str, str]  # a hash for each source file, and a version for each library


def get_library_versions() -> dict[str, str | None]:
    return {"python": platform.python_version(), **{name: _get_installed_version(name) for name in LIBRARIES}}


def get_git_commit() -> str | None:
    """Return the checkout's commit, with "-dirty" if it has uncommitted changes, or None outside git."""
    if not (PROJECT_DIRECTORY / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    result = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    return result.stdout.strip() or None


def get_code_versions(modules: Iterable[str]) -> CodeVersions:
    """Return the versions of the libraries, this package, the user's `modules` and their local imports."""
    source_files = set(PACKAGE_DIRECTORY.rglob("*.py"))
    pending_files = [path for name in modules for path in _find_local_files(name.partition(".")[0])]
    while pending_files:
        path = pending_files.pop()
        if path not in source_files:
            source_files.add(path)
            for name in _parse_imported_names(path.read_bytes()):
                pending_files += _find_local_files(name)
    # Run directories store these keys.
    versions = {f"the version of {name}": str(version) for name, version in get_library_versions().items()}
    hashes = {_get_relative_name(path): _hash_syntax_tree(path.read_bytes()) for path in sorted(source_files)}
    return versions | hashes


def diff_code_versions(first: CodeVersions, second: CodeVersions) -> list[str]:
    """Return the files and libraries that differ between `first` and `second`."""
    return [name for name in first | second if first.get(name) != second.get(name)]


def _parse_imported_names(source: bytes) -> set[str]:
    """Return the top-level modules that `source` imports."""
    names = set()
    for from_module, import_list in IMPORT_PATTERN.findall(source):
        for clause in (from_module or import_list).decode().split(","):  # such as "package.module as alias"
            if clause.strip():
                names.add(clause.split()[0].partition(".")[0])
    return names


def _get_relative_name(path: Path) -> str:
    """Return `path` relative to its import root, so that moving the project does not change it."""
    if path.is_relative_to(PACKAGE_DIRECTORY):
        return path.relative_to(PROJECT_DIRECTORY).as_posix()
    roots = [PROJECT_DIRECTORY, *(Path(root).absolute() for root in sys.path)]
    names = (path.relative_to(root).as_posix() for root in roots if path.is_relative_to(root))
    return min(names, key=len, default=path.name)


@cache
def _hash_syntax_tree(source: bytes) -> str:
    """Return a hash that does not depend on comments, docstrings or formatting."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return hash_values(ast.dump(ast.parse(source, optimize=2)))
    except SyntaxError:  # possible in a file that is never imported
        return hash_values(source)


def _find_local_files(name: str) -> list[Path]:
    """Return the source files of an uninstalled top-level module or package, without importing it."""
    if name == "__main__" or name in sys.stdlib_module_names:
        return []
    spec = find_spec(name)
    if spec is None:
        return []
    source_files: list[Path] = []
    for location in map(Path, spec.submodule_search_locations or [spec.origin or ""]):
        is_installed = "site-packages" in location.parts or "dist-packages" in location.parts
        if location.is_absolute() and not is_installed:
            source_files += [location] if location.suffix == ".py" else location.rglob("*.py")
    return source_files


def _get_installed_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # lit_vision can run from a checkout without being installed
        return None
