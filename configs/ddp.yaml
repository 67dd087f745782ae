# An overlay that uses every GPU of this node. data.batch_size is the global batch size, so the recipe is unchanged.
#   python -m lit_vision fit --config configs/vit_cifar.yaml --config configs/ddp.yaml
trainer:
  devices: auto
  strategy: ddp
