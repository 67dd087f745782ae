# An overlay for a few epochs from scratch, too few to overfit: Muon, small batches and little augmentation.
#   python -m lit_vision fit --config resnet18_cifar --config short --trainer.max_epochs 2
model:
  init_args:
    muon_lr: 0.01
    muon_args: {iterations: 3}
    lr: 2e-3
    schedule: linear
data:
  batch_size: 64
  augment:
    crop_padding: 0
  mix:
    mixup: 0
    cutmix: 0
