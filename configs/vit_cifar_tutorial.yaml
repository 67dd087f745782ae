# The network of vit_cifar.yaml with the settings of the usual tutorials: AdamW, dropout, MixUp and CutMix.
#   python -m lit_vision fit --config configs/vit_cifar_tutorial.yaml
cpu_bf16: true
model:
  class_path: ViTClassifier
  init_args:
    patch_size: 4
    width: 256
    depth: 6
    heads: 8
    mlp_ratio: 4
    dropout: 0.1
    lr: 5e-4
    min_lr: 1e-5
    warmup: 0.05
    weight_decay: 0.05
data:
  source: cifar10
  image_size: 32
  batch_size: 128
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 4
    flip: true
  mix:
    mixup: 0.2
    cutmix: 1.0
trainer:
  max_epochs: 100
