# finetune.yaml for a GPU: more epochs, larger images and batches, and random crops.
#   python -m lit_vision fit --config configs/finetune_long.yaml [--data.source my/photos]
cpu_bf16: true
monitor: val/calibrated_loss  # on a few hundred images, accuracy is too noisy to select the best checkpoint
model:
  class_path: TimmClassifier
  init_args:
    name: auto
    lr: 1e-4
    min_lr: 0
    warmup: 0.1
    weight_decay: 0.05
    layer_decay: 0.85
    head_scale: 0.3
    label_smoothing: 0.1
data:
  source: flowers
  image_size: 280  # name auto rounds it up to a multiple of the backbone's stride
  resize: stretch  # a center crop would discard the edges of the image
  batch_size: 32
  augment:
    flip: true
    crop_scale: 0.6
trainer:
  max_epochs: 12
