# The fast recipe, scaled up: wider, deeper and longer, with more augmentation.
#   python -m lit_vision fit --config configs/vit_cifar_wide.yaml
cpu_bf16: true
model:
  class_path: ViTClassifier
  init_args:
    stem: conv
    rotary: true
    width: 128
    depth: 4
    heads: 2
    mlp_ratio: 2
    pool: mean
    zero_init: true
    lr: 1e-2
    muon_lr: 0.02
    schedule: linear
    weight_decay: 0.05
    label_smoothing: 0.2
data:
  source: cifar10
  image_size: 32
  batch_size: 128
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 3
    reflect: true
    flip: true
    erase: 0.25
trainer:
  max_epochs: 20
  check_val_every_n_epoch: 4
