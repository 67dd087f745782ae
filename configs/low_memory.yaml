# An overlay that trades time for memory. Gradient accumulation keeps the effective batch size unchanged.
#   python -m lit_vision fit --config configs/swin_flowers.yaml --config configs/low_memory.yaml
micro_batches: 4
model:
  init_args:
    grad_checkpointing: true
