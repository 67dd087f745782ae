# Fine-tunes a pretrained Swin-T: a linear probe initializes the head, then all layers train for two epochs.
#   python -m lit_vision fit --config configs/swin_flowers.yaml [--data.source my/photos]
cpu_bf16: true
monitor: val/calibrated_loss  # on a few hundred images, accuracy is too noisy to select the best checkpoint
model:
  class_path: TimmClassifier
  init_args:
    name: swin_tiny_patch4_window7_224.ms_in22k_ft_in1k
    lr: 1e-4
    min_lr: 0
    warmup: 0.1
    weight_decay: 0.05
    layer_decay: 0.85
    head_scale: 0.5
data:
  source: flowers
  crop_fraction: 1
  batch_size: 8  # a short run benefits from more steps, and CPU throughput peaks at this size
  augment:
    flip: true
trainer:
  max_epochs: 2
