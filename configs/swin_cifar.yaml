# A three-stage Swin, from scratch, on the data and schedule of vit_cifar_tutorial.yaml.
#   python -m lit_vision fit --config configs/swin_cifar.yaml
cpu_bf16: true
model:
  class_path: TimmClassifier
  init_args:
    name: swin_tiny_patch4_window7_224
    pretrained: false
    timm_args:
      patch_size: 2
      window_size: 4
      depths: [2, 2, 2]
      num_heads: [3, 6, 12]
    drop_path: 0.1
    lr: 5e-4
data:
  source: cifar10
  image_size: 32
  batch_size: 128
  mean: [0.4914, 0.4822, 0.4465]
  std: [0.2470, 0.2435, 0.2616]
  augment:
    crop_padding: 4
    flip: true
  mix:
    mixup: 0.2
    cutmix: 1.0
trainer:
  max_epochs: 100
