# Skin cancer in HAM10000 (doi:10.1038/sdata.2018.161), by age. DATA/ham10000/manifest.csv has the columns image, label
# (melanoma, basal cell carcinoma or actinic keratosis), patient (the lesion), age and split.
#   fas-monai study studies/ham10000.yaml --data DATA --out runs/ham10000
# The last three settings shorten the bundle's recipe to a few minutes a run on one core.
title: Skin cancer in HAM10000, by age
bundle: general_resnet_fas
settings:
  manifest: ham10000/manifest.csv
  finding: skin cancer
  sensitivity: 0.85
  image_size: 80
  epochs: 4
  batch_size: 64
methods: [plain, fas, oversample, adversarial, transfer]
attributes: ["age:40:60:80"]
seeds: [0, 1, 2, 3, 4]
umap: false
