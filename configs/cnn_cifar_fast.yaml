# A small CNN, trained with Muon. It has the shortest time to accuracy, and is the baseline for the ViTs.
#   python -m lit_vision fit --config configs/cnn_cifar_fast.yaml
cpu_bf16: true
hard_examples: 0.333
ema: 0.98
model:
  class_path: NetClassifier
  init_args:
    net: lit_vision.nets.cnn.CNN
    net_args:
      widths: [48, 112, 224]
    lr: 3e-3
    norm_bias_lr: 0.05
    muon_lr: 0.008
    muon_args: {momentum: 0.65, iterations: 3, even_rows: true, kernel_rate: 10}
    warmup: 0.02
    schedule: linear
    min_lr: 3e-4
    weight_decay: 0
    label_smoothing: 0.2
data:
  source: cifar10
  image_size: 32
  batch_size: 128
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 2
    reflect: true
    flip: true
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 100
