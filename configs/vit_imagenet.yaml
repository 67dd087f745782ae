# ViT-S/16 on ImageNet-1k, after "Better plain ViT baselines for ImageNet-1k" (Beyer, Zhai and Kolesnikov, 2022).
# It has NOT been run in full; docs/recipes.md lists its differences from the paper.
#   python -m lit_vision fit --config configs/vit_imagenet.yaml --config ddp --data.source path/to/shards
model:
  class_path: ViTClassifier
  init_args:
    patch_size: 16
    width: 384
    depth: 12
    heads: 6
    pool: mean
    lr: 1e-3
    min_lr: 0
    warmup: 0.09  # 10,000 steps
    weight_decay: 0.1  # the paper's 1e-4, divided by lr, because torch's AdamW multiplies it by lr
data:
  source: ""
  image_size: 224
  crop_fraction: 0.875
  batch_size: 1024
  mean: [0.5, 0.5, 0.5]
  std: [0.5, 0.5, 0.5]
  augment:
    crop_scale: 0.05
    flip: true
    trivial: true
  mix:
    mixup: 0.2
trainer:
  max_epochs: 90
  gradient_clip_val: 1
