"""The baseline for the overhead of `fit`: a recipe's model and optimizer, without Lightning's loop."""

import itertools
from argparse import Namespace

from torch import Tensor

from benchmarks.baselines.loops import DEVICE, measure_throughput
from lit_vision.config.loading import parse_config
from lit_vision.config.validation import build_validated_classifier
from lit_vision.training.trainer import build_trainer

PRELOADED_BATCH_COUNT = 20


def run_bare_loop(arguments: Namespace) -> dict[str, float]:
    """Time `training_step` and the optimizer on batches that are already augmented and on the device."""
    config = parse_config("fit", arguments.fit_flags)
    data, model = build_validated_classifier(config)
    model.to(DEVICE)
    # This Trainer never runs. The model reads the precision and the step count from it.
    trainer_arguments = config.get_arguments("trainer") | {"max_epochs": -1, "max_steps": arguments.steps}
    model.trainer = build_trainer(trainer_arguments, cpu_bf16=config.run.cpu_bf16)
    batches = [
        (images.to(DEVICE), targets.to(DEVICE))
        for images, targets in itertools.islice(data.train_dataloader(), PRELOADED_BATCH_COUNT)
    ]
    optimizer = model.configure_optimizers()["optimizer"]

    def compute_loss(images: Tensor, targets: Tensor) -> Tensor:
        return model.training_step((images, targets))

    return measure_throughput(compute_loss, optimizer, batches, arguments.steps)
