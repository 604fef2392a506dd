# This is the paper's experiment on Harvard-FairVision's SLO fundus images.
# It needs GPUs, and has run only on synthetic files.
#   fas-monai manifest fairvision DATA/fairvision --modality slo --out DATA/fairvision/slo.csv
#   fas-monai study studies/fairvision_slo.yaml --data DATA --out runs/fairvision_slo
title: Harvard-FairVision, SLO fundus images
bundle: fundus_resnet_fas
settings: {manifest: fairvision/slo.csv, epochs: 10, image_size: 224}
backbones: [vgg16, swin_b, resnet, convnext, densenet, efficientnet, vit_b]
methods: [plain, balance, fas, oversample, adversarial, transfer, group_dro]
attributes: [race, gender, ethnicity, language, maritalstatus]
seeds: [0, 1, 2]
tune:
  learning_rate: [0.0001, 0.0005]
