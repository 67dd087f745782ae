import os
import subprocess
import sys

import pytest

from tests.samples import PROJECT_ROOT

SCRIPT_WITH_RUNNING_WORKER = """
import lightning, torch
import pytest
from lit_vision.training.signals import StopSignals, ignore_signals

with StopSignals().install_handlers(lightning.Trainer()):
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, worker_init_fn=ignore_signals))
    print(next(batches))
"""


@pytest.mark.slow
def test_a_worker_that_ignores_signals_does_not_block_the_exit():
    environment = os.environ | {"PYTHONPATH": str(PROJECT_ROOT)}
    command = [sys.executable, "-c", SCRIPT_WITH_RUNNING_WORKER]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "tensor([0])\n")
    assert "Traceback" not in result.stderr
