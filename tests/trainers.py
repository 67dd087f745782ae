"""A Trainer and model settings for tests that train without the command line."""

from lightning import Trainer

SMALL_VIT = {"patch_size": 2, "width": 16, "depth": 1, "heads": 2}


def build_quiet_trainer(**settings):
    """Return a Trainer without a logger, a progress bar or checkpoints."""
    return Trainer(logger=False, enable_progress_bar=False, enable_checkpointing=False, **settings)
