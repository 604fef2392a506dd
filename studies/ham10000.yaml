# Skin cancer in HAM10000 (doi:10.1038/sdata.2018.161), by age. DATA/ham10000/manifest.csv has the columns image, label
# (melanoma, basal cell carcinoma or actinic keratosis), patient (the lesion), age and split.
#   fas-monai study studies/ham10000.yaml --data DATA --out runs/ham10000
# The last four settings shorten the bundle's recipe to a few minutes a run on one core.
title: Skin cancer in HAM10000, by age
bundle: general_resnet_fas
settings:
  manifest: ham10000/manifest.csv
  image_size: 56
  epochs: 2
  batch_size: 128
  learning_rate: 0.002
methods: [plain, fas]
attributes: ["age:40:60:80"]
seeds: [0, 1, 2, 3, 4]
umap: false
