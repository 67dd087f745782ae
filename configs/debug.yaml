# An overlay that runs a few batches of any recipe, as a smoke test.
#   python -m lit_vision fit --config configs/vit_cifar.yaml --config configs/debug.yaml
trainer:
  max_epochs: 1
  limit_train_batches: 4
  limit_val_batches: 2
  limit_test_batches: 2
  log_every_n_steps: 1
