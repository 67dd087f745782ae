"""The fine-tuning baselines: all of a pretrained Swin-T, with a new head, under AdamW."""

import copy
import math
from argparse import Namespace
from collections.abc import Callable

import timm
import torch
import torch.nn.functional as F
from timm.data import create_transform, resolve_model_data_config
from timm.optim import create_optimizer_v2
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, LRScheduler, OneCycleLR, SequentialLR
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks.baselines.loops import DEVICE, WORKER_COUNT, autocast_bf16, compute_accuracy

MODEL_NAME = "swin_tiny_patch4_window7_224.ms_in22k_ft_in1k"
BATCH_SIZE = 32
WARMUP_FRACTION = 0.1


def run_plain_finetune(arguments: Namespace) -> dict[str, float]:
    def build_scheduler(optimizer: Optimizer, step_count: int) -> LRScheduler:
        return OneCycleLR(optimizer, max_lr=arguments.lr, total_steps=step_count, pct_start=WARMUP_FRACTION)

    return _run_finetune(arguments, build_scheduler)


def run_tutorial_finetune(arguments: Namespace) -> dict[str, float]:
    def build_scheduler(optimizer: Optimizer, step_count: int) -> LRScheduler:
        warmup_step_count = math.ceil(WARMUP_FRACTION * step_count)
        warmup = LinearLR(optimizer, start_factor=1 / warmup_step_count, total_iters=warmup_step_count)
        decay = CosineAnnealingLR(optimizer, T_max=step_count - warmup_step_count)
        return SequentialLR(optimizer, [warmup, decay], milestones=[warmup_step_count])

    return _run_finetune(arguments, build_scheduler)


def _run_finetune(
    arguments: Namespace, build_scheduler: Callable[[Optimizer, int], LRScheduler]
) -> dict[str, float]:
    """Fine-tune, and return the validation and test accuracy of the epoch that validates best."""
    torch.manual_seed(arguments.seed)
    datasets = {
        split: ImageFolder(arguments.photos / split, allow_empty=True) for split in ("train", "val", "test")
    }
    net = timm.create_model(MODEL_NAME, pretrained=True, num_classes=len(datasets["train"].classes))
    net.to(DEVICE)
    data_config = resolve_model_data_config(net)
    datasets["train"].transform = create_transform(
        **data_config, is_training=True, scale=(arguments.crop_scale, 1.0), color_jitter=None
    )
    for split in ("val", "test"):
        datasets[split].transform = create_transform(**data_config)
    loaders = {
        split: DataLoader(dataset, BATCH_SIZE, shuffle=split == "train", num_workers=WORKER_COUNT)
        for split, dataset in datasets.items()
    }
    optimizer = create_optimizer_v2(net, "adamw", lr=arguments.lr, weight_decay=0.05, fused=True)
    scheduler = build_scheduler(optimizer, arguments.epochs * len(loaders["train"]))

    best_accuracy = -1.0
    best_weights = {}
    for _ in range(arguments.epochs):
        net.train()
        for images, labels in loaders["train"]:
            optimizer.zero_grad()
            with autocast_bf16():
                loss = F.cross_entropy(net(images.to(DEVICE)), labels.to(DEVICE))
            loss.backward()
            optimizer.step()
            scheduler.step()
        accuracy = compute_accuracy(net, loaders["val"])
        if accuracy >= best_accuracy:
            best_accuracy = accuracy
            best_weights = copy.deepcopy(net.state_dict())
    net.load_state_dict(best_weights)
    return {"val": best_accuracy, "test": compute_accuracy(net, loaders["test"])}
