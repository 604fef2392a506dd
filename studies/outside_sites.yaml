# Each site is left out in turn. DATA/sites.csv joins several sites' photographs, such as those of ODIR-5K, DeepDRiD and
# Rahim's set, with the columns image, grade (0 to 4), patient and site. No two patients may share an id.
#   fas-monai study studies/outside_sites.yaml --data DATA --out runs/outside_sites
title: Referable DR at a site that the model never saw
bundle: fundus_resnet_fas
settings:
  manifest: sites.csv
  task: grades
  label_column: grade
  positive: [2, 3, 4]
  frozen: true
  hidden: 128
  image_size: 224
  epochs: 8
  batch_size: 128
backbones:
  - {name: DINOv2-small, backbone: facebook/dinov2-small}
methods: [plain, fas]
attributes: [site]
seeds: [0, 1]
outside: site
umap: false
