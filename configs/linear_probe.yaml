# An overlay that stops after the linear probe: one forward pass over the data, and no fine-tuning.
#   python -m lit_vision fit --config configs/swin_flowers.yaml --config configs/linear_probe.yaml
model:
  init_args:
    probe: true
trainer:
  max_epochs: 0
