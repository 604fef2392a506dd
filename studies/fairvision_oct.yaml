# This is the paper's experiment on Harvard-FairVision's OCT volumes.
# It needs GPUs, and has run only on synthetic files.
#   fas-monai manifest fairvision DATA/fairvision --modality oct --out DATA/fairvision/oct.csv
#   fas-monai study studies/fairvision_oct.yaml --data DATA --out runs/fairvision_oct
title: Harvard-FairVision, OCT volumes
bundle: oct_resnet_fas
settings: {manifest: fairvision/oct.csv, epochs: 10, image_size: [128, 200, 200], batch_size: 2}
backbones:
  - {name: 3D ResNet18, backbone: resnet18}
  - {name: 3D DenseNet121, backbone: densenet121}
  - vgg16
  - swin_b
  - resnet
  - convnext
  - densenet
  - efficientnet
  - vit_b
methods: [plain, balance, fas, oversample, adversarial, transfer, group_dro]
attributes: [race, gender, ethnicity, language, maritalstatus]
seeds: [0, 1, 2]
tune:
  learning_rate: [0.0001, 0.0005]
