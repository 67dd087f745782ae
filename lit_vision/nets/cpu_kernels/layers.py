"""Subclasses of torch's layers that compute the same function faster on a CPU."""

import math
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_vision.nets.cpu_kernels import winograd

MIN_ONEDNN_ELEMENTS = 2**15
MIN_WINOGRAD_SIZE = 32  # of the batch and the channels; below it, the transforms cost more than they save


class OneDnnLinear(nn.Linear):
    """On AMD with AVX-512, runs as a 1x1 convolution, for which torch uses oneDNN: twice as fast as MKL."""

    def forward(self, input: Tensor) -> Tensor:
        is_large = _is_eager_cpu_float32(input) and input.numel() >= MIN_ONEDNN_ELEMENTS
        if not (is_large and _is_mkl_ignoring_avx512()):
            return super().forward(input)
        # With one thread, torch selects oneDNN only for a batch size of 16 or more.
        row_count = input.numel() // self.in_features
        batch_size = math.gcd(16, row_count) if torch.get_num_threads() == 1 else 1
        channels_last = input.reshape(batch_size, -1, 1, self.in_features).permute(0, 3, 1, 2)
        output = F.conv2d(channels_last, self.weight[:, :, None, None], self.bias)
        return output.permute(0, 2, 3, 1).reshape(*input.shape[:-1], self.out_features)


class WinogradConv2d(nn.Conv2d):
    """Trains a 3x3 convolution with Winograd's algorithm where that is faster. Evaluation uses torch's."""

    def forward(self, input: Tensor) -> Tensor:
        is_training = self.training and torch.is_grad_enabled()
        if not (is_training and _is_eager_cpu_float32(input) and self._should_use_winograd(input)):
            return super().forward(input)
        return winograd.convolve(input, self.weight)

    def _should_use_winograd(self, input: Tensor) -> bool:
        is_supported = (
            self.kernel_size == (3, 3)
            and self.padding == self.stride == self.dilation == (1, 1)
            and self.padding_mode == "zeros"
            and self.groups == 1
            and self.bias is None
            and input.shape[-2] == input.shape[-1]
        )
        is_large = min(len(input), self.in_channels, self.out_channels) >= MIN_WINOGRAD_SIZE
        return is_supported and is_large and not _is_mkl_ignoring_avx512()


class FastDropout(nn.Dropout):
    """Dropout that generates a quarter as many random numbers."""

    def forward(self, input: Tensor) -> Tensor:
        return apply_dropout(input, self.p) if self.training else input


def apply_dropout(input: Tensor, probability: float) -> Tensor:
    """Apply dropout with one 64-bit random number per four elements. torch generates one per element."""
    if not (0 < probability < 1 and _is_eager_cpu(input)):
        return F.dropout(input, probability)
    random_int64 = torch.empty((input.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    random_int16 = random_int64.view(torch.int16)[: input.numel()].view(input.shape)
    keep_mask = random_int16 >= int(probability * 2**16) - 2**15
    return (input * keep_mask.view(torch.uint8).to(input.dtype)).mul_(1 / (1 - probability))


def _is_eager_cpu(input: Tensor) -> bool:
    return input.is_cpu and not torch.compiler.is_compiling()


def _is_eager_cpu_float32(input: Tensor) -> bool:
    return _is_eager_cpu(input) and input.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


@cache
def _is_mkl_ignoring_avx512() -> bool:
    """Return whether this is an AMD CPU with AVX-512, which MKL uses only on Intel CPUs."""
    cpuinfo = Path("/proc/cpuinfo")
    has_avx512_and_mkl = (
        torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()
    )
    return has_avx512_and_mkl and cpuinfo.exists() and b"AuthenticAMD" in cpuinfo.read_bytes()
