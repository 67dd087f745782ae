"""The hardware that the benchmarks run on, and the environment of their subprocesses."""

import os
import sys
from pathlib import Path

import torch

PROJECT_ROOT = Path(__file__).resolve().parents[1]
HAS_CUDA = torch.cuda.is_available()


def describe_hardware() -> str:
    return torch.cuda.get_device_name() if HAS_CUDA else f"CPU, {torch.get_num_threads()} threads"


def build_module_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs `module`. -P stops the working directory from shadowing a package."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def build_environment() -> dict[str, str]:
    """Return environment variables under which a subprocess imports from this checkout."""
    import_paths = [str(PROJECT_ROOT), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, import_paths))}
