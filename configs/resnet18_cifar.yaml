# ResNet-18 with a stem for 32 px, from scratch, on the data and schedule of vit_cifar_tutorial.yaml.
#   python -m lit_vision fit --config configs/resnet18_cifar.yaml
cpu_bf16: true
model:
  class_path: TimmClassifier
  init_args:
    name: resnet18
    pretrained: false
    small_stem: true
    lr: 2e-3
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
