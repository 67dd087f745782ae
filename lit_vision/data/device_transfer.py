"""Host-to-device tensor copies."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy `tensor` to `device`, asynchronously on CUDA only.

    CUDA stages pageable memory before the call returns, so the source may be a temporary. Other backends,
    such as MPS, may read the source after it has been freed.
    """
    return tensor.to(device, non_blocking=device.type == "cuda")
