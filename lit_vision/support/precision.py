"""Computation in fp32, whatever the Trainer's precision is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, and also TF32, which cuDNN uses for convolutions by default."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    previous_precisions = [(backend, backend.fp32_precision) for backend in (cudnn.conv, cudnn.rnn, matmul)]
    cudnn_allowed_tf32 = cudnn.conv.fp32_precision == "tf32"
    matmul_allowed_tf32 = matmul.fp32_precision == "tf32"
    # Setting `allow_tf32` also sets the newer `fp32_precision` flags.
    cudnn.allow_tf32 = False
    matmul.allow_tf32 = False
    try:
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        cudnn.allow_tf32 = cudnn_allowed_tf32
        matmul.allow_tf32 = matmul_allowed_tf32
        for backend, precision in previous_precisions:
            backend.fp32_precision = precision
