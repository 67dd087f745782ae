"""Runs one baseline, and prints its metrics as JSON."""

import argparse
import json
from pathlib import Path
from pkgutil import resolve_name

import timm
import torch

from benchmarks.baselines.loops import USE_BF16
from benchmarks.environment import HAS_CUDA

# Only the chosen one is imported, because the measurement includes the startup of the process.
BASELINES = {
    "plain_loop": "cifar:run_plain_loop",
    "timm_stack": "cifar:run_timm_stack",
    "timm_to_accuracy": "cifar:run_timm_to_accuracy",
    "bare_loop": "bare_loop:run_bare_loop",
    "plain_finetune": "finetuning:run_plain_finetune",
    "tutorial_finetune": "finetuning:run_tutorial_finetune",
    "timm_predict": "prediction:run_timm_predict",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.baselines", description=__doc__)
    parser.add_argument("baseline", choices=BASELINES)
    parser.add_argument("--arrays", type=Path, help="an .npz file of each split's images and labels")
    parser.add_argument("--photos", type=Path, help="a directory of image files")
    parser.add_argument("--model", type=Path, help="a model directory that timm loads")
    parser.add_argument("--steps", type=int, help="the number of timed optimizer steps")
    parser.add_argument("--seconds", type=float, help="the training time of timm_to_accuracy")
    parser.add_argument("--epochs", type=int, default=3, help="the epoch count of a fine-tune")
    parser.add_argument("--lr", type=float, default=3e-4, help="the peak learning rate of a fine-tune")
    parser.add_argument("--crop_scale", type=float, default=0.3, help="the minimum area fraction of a crop")
    parser.add_argument("--seed", type=int, default=0, help="the seed of a fine-tune")
    parser.add_argument("--dropout", type=float, default=0.0, help="the dropout probability of timm_stack")
    parser.add_argument("--fit_flags", type=json.loads, help="the flags of `fit`, as a JSON list")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    timm.layers.set_fused_attn(HAS_CUDA or not USE_BF16)  # on a CPU in bf16, unfused attention is faster
    torch.multiprocessing.set_start_method("fork")  # the fastest for loader workers, and lit_vision's choice
    run_baseline = resolve_name(f"benchmarks.baselines.{BASELINES[arguments.baseline]}")
    print(json.dumps(run_baseline(arguments)))


if __name__ == "__main__":
    main()
