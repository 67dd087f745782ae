import resource
import tracemalloc

import pytest
import torch

from lit_vision.checkpoint.io import AtomicCheckpointIO
from lit_vision.support.errors import RunError

CHECKPOINT = {"weights": torch.zeros(2**20)}
CHECKPOINT_BYTES = CHECKPOINT["weights"].nbytes


@pytest.mark.parametrize("max_bytes", [0, 1000, CHECKPOINT_BYTES // 2, CHECKPOINT_BYTES + 1000])
def test_failed_write_names_its_cause_and_keeps_the_previous_checkpoint(tmp_path, max_bytes):
    path = tmp_path / "checkpoints/last.ckpt"
    AtomicCheckpointIO().save_checkpoint({"step": 1}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        with pytest.raises(RunError, match="File too large; the previous checkpoint is intact"):
            AtomicCheckpointIO().save_checkpoint(CHECKPOINT, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]


def test_save_does_not_buffer_the_checkpoint_in_memory(tmp_path):
    tracemalloc.start()
    try:
        AtomicCheckpointIO().save_checkpoint(CHECKPOINT, tmp_path / "last.ckpt")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < CHECKPOINT_BYTES / 2
    assert torch.equal(torch.load(tmp_path / "last.ckpt")["weights"], CHECKPOINT["weights"])
