"""Selection of the device, precision and thread count."""

import ctypes
import os
import platform
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from torch.optim import Optimizer

from lit_vision.support.console import log_warning
from lit_vision.support.errors import pluralize, require
from lit_vision.support.slurm import count_cores_per_rank

FP32_PRECISIONS = ("32", "32-true")
FP16_PRECISIONS = ("16", "16-mixed", "16-true")
PCI_DEVICES_DIRECTORY = Path("/sys/bus/pci/devices")
PCI_VENDOR_NVIDIA = "0x10de"
PCI_CLASS_DISPLAY = "0x03"
M_TRIM_THRESHOLD = -1  # from glibc's malloc.h
M_MMAP_MAX = -4


def choose_hardware(accelerator: Any, precision: Any, cpu_bf16: bool = False) -> dict[str, Any]:
    """Return the Trainer's `accelerator` and `precision`, resolving "auto" and None for this hardware."""
    if accelerator == "auto":  # never MPS, which is untested
        accelerator = get_default_device()
    elif accelerator in ("cuda", "gpu") and torch.cuda.is_available():
        incompatibility = check_gpu_compatibility()
        require(not incompatibility, incompatibility)
    is_cuda = accelerator in ("cuda", "gpu") and torch.cuda.is_available()
    if precision is None and is_cuda:
        precision = "bf16-mixed" if torch.cuda.is_bf16_supported(including_emulation=False) else "16-mixed"
    if precision is None and accelerator == "cpu" and cpu_bf16 and has_native_bf16():
        precision = "bf16-mixed"
    precision = precision or "32-true"
    require(
        accelerator != "cpu" or str(precision) not in FP16_PRECISIONS,
        f"trainer.precision {precision} needs a GPU; on a CPU use 32-true or bf16-mixed",
    )
    require(
        is_cuda or accelerator not in ("mps", "gpu") or str(precision) in FP32_PRECISIONS,
        f"trainer.precision {precision} needs a CUDA GPU; on MPS use 32-true",
    )
    return {"accelerator": accelerator, "precision": precision}


def get_default_device() -> str:
    """Return "cuda" if torch can use a GPU, otherwise "cpu". Warn if a GPU is present but unusable."""
    if torch.cuda.is_available():
        incompatibility = check_gpu_compatibility()
        if not incompatibility:
            return "cuda"
        log_warning(f"{incompatibility}; using the CPU")
    elif has_nvidia_gpu():
        if torch.version.cuda:
            hint = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        else:
            hint = f"torch {torch.__version__} is a CPU-only build; install a CUDA build from pytorch.org"
        log_warning(f"there is an NVIDIA GPU, but torch cannot use it ({hint}); using the CPU")
    return "cpu"


def check_gpu_compatibility() -> str:
    """Return an error message if the installed torch has no kernels for the GPU, otherwise "".

    `torch.cuda.is_available()` is True even for such a GPU.
    """
    matches = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    architectures = [(prefix, int(version)) for prefix, version in matches]
    if not architectures:  # for example, a ROCm build
        return ""
    major, minor = torch.cuda.get_device_capability()
    capability = 10 * major + minor
    # A binary (sm) runs within its major version. PTX (compute) also runs on every later one.
    if any(
        version <= capability and (prefix == "compute" or version // 10 == major)
        for prefix, version in architectures
    ):
        return ""
    is_too_old = capability < min(version for _, version in architectures)
    install_command = (
        "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"
        if is_too_old
        else "pip install --upgrade torch torchvision"
    )
    return (
        f"the GPU (compute capability {major}.{minor}) is too {'old' if is_too_old else 'new'} for torch "
        f"{torch.__version__}. Install a compatible build, for example: {install_command}"
    )


def tune_process(trainer: Trainer) -> None:
    """Set this rank's thread count, unless OMP_NUM_THREADS does, and configure malloc for CPU training."""
    is_cpu = trainer.strategy.root_device.type == "cpu"
    if is_cpu:
        retain_freed_memory()
    if "OMP_NUM_THREADS" in os.environ or (is_cpu and trainer.world_size == 1):
        return
    if is_cpu:
        torch.set_num_threads(min(torch.get_num_threads(), count_cores_per_rank(trainer.num_devices)))
    else:
        torch.set_num_threads(1)  # idle threads spin, which delays kernel launches
    if trainer.world_size > 1:  # subprocesses inherit this, and Lightning then keeps the thread count
        os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())


def has_native_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Emulated bf16 is several times slower than fp32."""
    return torch.cpu._is_avx512_bf16_supported()


def has_nvidia_gpu() -> bool:
    """Return whether this machine has an NVIDIA GPU, without using torch."""
    # Neither Windows nor WSL lists the GPU in sysfs, but the Windows driver puts nvidia-smi on the PATH.
    # On Linux that proves nothing: clusters install nvidia-smi on their CPU nodes too.
    if platform.system() == "Windows" or "microsoft" in platform.release().lower():
        return shutil.which("nvidia-smi") is not None
    return any(
        (device / "vendor").read_text().startswith(PCI_VENDOR_NVIDIA)
        and (device / "class").read_text().startswith(PCI_CLASS_DISPLAY)
        for device in PCI_DEVICES_DIRECTORY.glob("*")
    )


def describe_hardware(trainer: Trainer) -> str:
    """Return the devices and precision as text. Checkpoints store it, and a resume reports any change."""
    device = trainer.strategy.root_device
    name = device.type.upper()
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"CPU ({platform.machine()}, {pluralize(torch.get_num_threads(), 'thread')})"
    if trainer.world_size > 1:
        name = f"{trainer.world_size} x {name}"
    return f"{name}, precision {trainer.precision}"


def get_pending_scaler(trainer: Trainer, optimizer: Optimizer) -> torch.amp.GradScaler | None:
    """Return the fp16 scaler if gradients are still scaled: Lightning leaves that to a fused optimizer."""
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    return getattr(trainer.precision_plugin, "scaler", None) if is_fused else None


def retain_freed_memory() -> None:
    """Stop glibc from returning large blocks to the OS, which causes page faults in every CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
