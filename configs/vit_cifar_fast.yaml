# The fastest ViT recipe: the stem of cnn_cifar_fast.yaml, then one block on 4 x 4 tokens with convolutions in its MLP.
#   python -m lit_vision fit --config configs/vit_cifar_fast.yaml
cpu_bf16: true
hard_examples: 0.333
ema: 0.98
model:
  class_path: ViTClassifier
  init_args:
    stem: whitening
    patch_size: 8
    width: 224
    depth: 1
    heads: 2
    mlp: lit_vision.nets.local.ConvMlp
    mlp_ratio: 2.86
    norm: lit_vision.nets.local.TokenBatchNorm
    pool: mean
    zero_init: true
    lr: 3e-3
    norm_bias_lr: 0.05
    muon_lr: 0.008
    muon_args: {momentum: 0.65, iterations: 3, even_rows: true, kernel_rate: 10}
    warmup: 0.02
    schedule: linear
    min_lr: 3e-4
    weight_decay: 0
    label_smoothing: 0.1
data:
  source: cifar10
  image_size: 32
  batch_size: 128
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 1
    reflect: true
    flip: true
trainer:
  max_epochs: 12
  check_val_every_n_epoch: 100
