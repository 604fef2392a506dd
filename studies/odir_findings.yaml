# ODIR-5K's eight findings by sex and age, with every patient tested. Write the manifest first:
#   fas-monai manifest odir DATA/odir5k --out DATA/odir5k/findings.csv
#   fas-monai study studies/odir_findings.yaml --data DATA --out runs/odir_findings
title: ODIR-5K's eight findings in five folds
note: The findings are the patient's, so one eye may not show them.
bundle: fundus_resnet_fas
settings:
  manifest: odir5k/findings.csv
  task: findings
  label_column: N,D,G,C,A,H,M,O
  frozen: true
  hidden: 128
  image_size: 224
  epochs: 8
  batch_size: 128
backbones:
  - {name: DINOv2-small, backbone: facebook/dinov2-small}
methods: [plain, fas]
attributes: [sex, "age:50:65"]
seeds: [0, 1]
folds: 5
umap: false
