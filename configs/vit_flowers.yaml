# Fine-tunes a pretrained ViT-S/16: a linear probe initializes the head, then all layers train for two epochs.
#   python -m lit_vision fit --config configs/vit_flowers.yaml [--data.source my/photos]
cpu_bf16: true
monitor: val/calibrated_loss  # on a few hundred images, accuracy is too noisy to select the best checkpoint
model:
  class_path: TimmClassifier
  init_args:
    name: vit_small_patch16_224.augreg_in21k_ft_in1k
    lr: 6e-5
    min_lr: 0
    warmup: 0.1
    weight_decay: 0.05
    layer_decay: 0.85
data:
  source: flowers
  crop_fraction: 1
  batch_size: 8  # a short run benefits from more steps, and CPU throughput peaks at this size
  augment:
    flip: true
trainer:
  max_epochs: 2
