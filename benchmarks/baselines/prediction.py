"""The prediction baseline: timm's dataset and loader, with a model that lit_vision exported."""

from argparse import Namespace

import timm
import torch
from timm.data import create_dataset, create_loader, resolve_model_data_config

from benchmarks.baselines.loops import DEVICE, WORKER_COUNT
from benchmarks.environment import HAS_CUDA


@torch.inference_mode()
def run_timm_predict(arguments: Namespace) -> dict[str, float]:
    """Classify every image in `arguments.photos`, with one loader worker for each core."""
    net = timm.create_model(f"local-dir:{arguments.model}", pretrained=True).eval().to(DEVICE)
    loader = create_loader(
        create_dataset("", str(arguments.photos)),
        batch_size=16,
        use_prefetcher=HAS_CUDA,
        num_workers=WORKER_COUNT + 1,
        **resolve_model_data_config(net),
    )
    predictions = torch.cat([net(images).softmax(1).argmax(1) for images, _ in loader])
    return {"images": len(predictions)}
