# vit_cifar_fast.yaml, sized for a GPU, where a step of 1,000 images takes little longer than one of 100.
#   python -m lit_vision fit --config configs/vit_cifar_gpu.yaml
cpu_bf16: true
hard_examples: 0.7
ema: 0.98
model:
  class_path: ViTClassifier
  init_args:
    stem: whitening
    patch_size: 8
    width: 384
    depth: 2
    heads: 6
    mlp: lit_vision.nets.local.ConvMlp
    mlp_ratio: 1.25
    norm: lit_vision.nets.local.TokenBatchNorm
    pool: mean
    zero_init: true
    lr: 2e-3
    norm_bias_lr: 0.03
    muon_lr: 0.012
    muon_args: {momentum: 0.65, iterations: 3, even_rows: true, kernel_rate: 10}
    warmup: 0.02
    schedule: linear
    min_lr: 1e-4
    weight_decay: 0
    label_smoothing: 0.2
data:
  source: cifar10
  image_size: 32
  batch_size: 1000
  batches_per_chunk: 16
  eval_batch_multiplier: 4
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 3
    reflect: true
    flip: true
    trivial: true
trainer:
  max_epochs: 60
  check_val_every_n_epoch: 100
