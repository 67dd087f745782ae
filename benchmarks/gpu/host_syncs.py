"""A callback that finds the host-device syncs in training steps."""

import json
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import torch
from lightning import Callback, Trainer

from benchmarks.environment import HAS_CUDA

MONITORED_STEPS = range(10, 20)  # none of these logs a row of metrics, which needs a sync
OUTPUT_FILENAME = "host_syncs.json"


class HostSyncRecorder(Callback):
    """Writes the number of syncs that each source line forces during MONITORED_STEPS to OUTPUT_FILENAME."""

    def __init__(self) -> None:
        self.exit_stack = ExitStack()
        self.recorded_warnings: list[warnings.WarningMessage] = []

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        if trainer.global_step == MONITORED_STEPS.start:
            recorder = warnings.catch_warnings(record=True, action="always")
            self.recorded_warnings = self.exit_stack.enter_context(recorder)
            if HAS_CUDA:
                torch.cuda.set_sync_debug_mode("warn")
                self.exit_stack.callback(torch.cuda.set_sync_debug_mode, "default")
        if trainer.global_step == MONITORED_STEPS.stop:
            self.exit_stack.close()
            sync_counts = Counter(
                f"{warning.filename}:{warning.lineno}"
                for warning in self.recorded_warnings
                if "called a synchronizing" in str(warning.message)
            )
            Path(trainer.default_root_dir, OUTPUT_FILENAME).write_text(
                json.dumps(sync_counts), encoding="utf-8"
            )
