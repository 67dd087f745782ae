"""Rejects the Lightning callbacks that would have no effect in `fit`, or would corrupt its results."""

from collections.abc import Sequence

from lightning import Callback
from lightning.pytorch import callbacks

from lit_vision.support.errors import InputError, require

UNSUPPORTED_CALLBACKS: dict[type[Callback], str] = {
    callbacks.WeightAveraging: (
        "best.ckpt would hold the unaveraged weights with the average's metrics; use --ema 0.999, "
        "or StochasticWeightAveraging"
    ),
    callbacks.BatchSizeFinder: (
        "it would change data.batch_size without a record in config.yaml; set --data.batch_size, "
        "with --micro_batches if memory is short"
    ),
    callbacks.LearningRateFinder: (
        "it would change model.lr without a record in config.yaml; call Tuner.lr_find in Python, "
        "or run a sweep over model.lr"
    ),
    callbacks.GradientAccumulationScheduler: (
        "the schedule and the sampler need a constant number of steps in each epoch; "
        "use --trainer.accumulate_grad_batches"
    ),
    callbacks.BaseFinetuning: (
        "it adds parameter groups that the schedule and a resume do not know; use --model.train_blocks, "
        "--model.layer_decay or --model.probe"
    ),
    callbacks.ModelPruning: (
        "it renames the parameters, so the checkpoints would not load; prune a trained model in Python"
    ),
    callbacks.OnExceptionCheckpoint: (
        "it saves in the middle of a step, which does not resume exactly; last.ckpt is already written on "
        "Ctrl-C, on SIGTERM and every --save_minutes"
    ),
    callbacks.BasePredictionWriter: "it runs only in Trainer.predict; use the predict command",
}


def validate_callbacks(custom_callbacks: Sequence[Callback], has_ema: bool) -> None:
    for callback in custom_callbacks:
        for cls, reason in UNSUPPORTED_CALLBACKS.items():
            if isinstance(callback, cls):
                raise InputError(f"trainer.callbacks cannot include {type(callback).__name__}: {reason}")
        require(
            not (has_ema and isinstance(callback, callbacks.StochasticWeightAveraging)),
            "StochasticWeightAveraging and ema both replace the weights with an average; add --ema null",
        )
