# This is the paper's ODIR-5K experiment on frozen backbones. Write the manifest first:
#   fas-monai manifest odir DATA/odir5k --out DATA/odir5k/manifest.csv
#   fas-monai study studies/odir_frozen.yaml --data DATA --out runs/odir_frozen
title: ODIR-5K on frozen backbones
bundle: fundus_resnet_fas
settings:
  manifest: odir5k/manifest.csv
  frozen: true
  hidden: 128
  image_size: 224
  epochs: 8
  batch_size: 128
backbones:
  - {name: ViT-B, backbone: google/vit-base-patch16-224}
  - {name: DINOv2-small, backbone: facebook/dinov2-small}
methods: [plain, balance, fas, fas_divergence, fas_released, oversample, adversarial, transfer, group_dro]
attributes: [sex, "age:50:65"]
seeds: [0, 1, 2, 3, 4]
