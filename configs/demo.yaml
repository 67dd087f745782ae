# A small ViT on generated shapes. Nothing is downloaded.
#   python -m lit_vision fit --config configs/demo.yaml
samples: 12
model:
  class_path: ViTClassifier
  init_args:
    patch_size: 4
    width: 48
    depth: 3
    heads: 2
    mlp_ratio: 2
    pool: mean
    lr: 3e-3
    warmup: 0.1
data:
  source: shapes
  batch_size: 64
  augment:
    crop_padding: 2
    flip: true
trainer:
  max_epochs: 6
