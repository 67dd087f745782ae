# The general fine-tuning recipe: linear probes select a backbone and initialize its head, then all layers train.
#   python -m lit_vision fit --config configs/finetune.yaml [--data.source my/photos]
cpu_bf16: true
monitor: val/calibrated_loss  # on a few hundred images, accuracy is too noisy to select the best checkpoint
auto_epochs: [2, 5]
model:
  class_path: TimmClassifier
  init_args:
    name: auto
    lr: 4e-5
    min_lr: 0
    warmup: 0.1
    weight_decay: 0.05
    layer_decay: 0.85
    head_scale: 0.3  # a confident head would leave the backbone little gradient
data:
  source: flowers
  image_size: 196  # name auto rounds it up to a multiple of the backbone's stride
  resize: stretch  # a center crop would discard the edges of the image
  batch_size: 8  # a short run benefits from more steps, and CPU throughput peaks at this size
  augment:
    flip: true
