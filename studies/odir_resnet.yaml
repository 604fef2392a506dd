# This compares plain training with FAS on ODIR-5K, with the fundus bundle's defaults. It is untested.
#   fas-monai manifest odir DATA/odir5k --out DATA/odir5k/manifest.csv
#   fas-monai study studies/odir_resnet.yaml --data DATA --out runs/odir_resnet
title: ODIR-5K with a fine-tuned ResNet18
bundle: fundus_resnet_fas
settings: {manifest: odir5k/manifest.csv}
methods: [plain, fas]
attributes: [sex]
