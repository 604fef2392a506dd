# This is the paper's ODIR-5K experiment, with every backbone fine-tuned. It needs GPUs, and is untested.
#   fas-monai manifest odir DATA/odir5k --out DATA/odir5k/manifest.csv
#   fas-monai study studies/odir.yaml --data DATA --out runs/odir
title: ODIR-5K
bundle: fundus_resnet_fas
settings: {manifest: odir5k/manifest.csv, image_size: 224, epochs: 10}
backbones: [vgg16, swin_b, resnet, convnext, densenet, efficientnet, vit_b]
methods: [plain, balance, fas, oversample, adversarial, transfer, group_dro]
attributes: [sex]
seeds: [0, 1, 2]
tune:
  learning_rate: [0.0001, 0.0005]
