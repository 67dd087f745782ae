"""`prepare`: download and cache what a run needs, so that it can start offline."""

from lit_vision.config.build import build_data_and_model
from lit_vision.config.schema import Config
from lit_vision.data.summary import print_dataset_summary
from lit_vision.support.console import log_info
from lit_vision.support.files import get_cache_directory


def prepare(config: Config) -> None:
    data, _ = build_data_and_model(config, config.checkpoint)
    print_dataset_summary(data.splits)
    data.splits.require_trainable(data.input_spec.classes)
    index = data.dataset.index  # building the dataset decodes the images, if they fit the cache
    counts = f"{len(index):,} images of {len(index.classes):,} classes"
    log_info(f"{counts}; cache in {get_cache_directory()}", topic="Ready")
