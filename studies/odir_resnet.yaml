# Plain training against FAS with the fundus bundle's defaults. The commands are those of odir_frozen.yaml.
title: ODIR-5K with a fine-tuned ResNet18
bundle: fundus_resnet_fas
settings: {manifest: odir5k/manifest.csv}
methods: [plain, fas]
attributes: [sex]
