# The reference: a plain ViT of 4,771,082 parameters, trained from scratch on CIFAR-10.
#   python -m lit_vision fit --config configs/vit_cifar.yaml
cpu_bf16: true
model:
  class_path: ViTClassifier
  init_args:
    patch_size: 4
    width: 256
    depth: 6
    heads: 8
    mlp_ratio: 4
    lr: 2e-3
    muon_lr: 0.01
    min_lr: 1e-5
    warmup: 0.05
    schedule: linear
    weight_decay: 0.1
    label_smoothing: 0.1
data:
  source: cifar10
  image_size: 32
  batch_size: 256
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 4
    flip: true
    trivial: true
trainer:
  max_epochs: 15
