# A minority in ODIR-5K has few images, and they look different. Plant the gap, and then run the study:
#   python -m benchmarks.planted_gaps DATA/odir5k/manifest.csv scarce runs/planted
#   fas-monai study studies/planted_scarce.yaml --data runs --out runs/scarce
title: A planted scarcity
note: >-
  The gap is planted in real ODIR-5K photographs. The minority's images are the green channel, inverted.
  The minority is a random tenth of the patients. Each held-out image is scored once by each group's rule.
bundle: fundus_resnet_fas
settings:
  manifest: planted/scarce.csv
  cache_dir: cache
  frozen: true
  image_size: 224
  epochs: 12
  batch_size: 64
  select_by: worst_group_auc
backbones:
  - {name: DINOv2-small, backbone: facebook/dinov2-small}
methods:
  - plain
  - balance
  - {name: fas with defaults, method: fas, tuned: false}
  - {method: fas, tune: {fas_budget: [0.33, 0.67, 1]}}
  - oversample
  - {method: group_dro, tune: {dro_step: [0.01, 0.03, 0.1]}}
  - transfer
  - {name: ceiling, method: plain, manifest: planted/scarce_ceiling.csv}
attributes: [planted_group]
seeds: [0, 1, 2, 3, 4]
fractions: {values: [0.25, 0.5], group: minority, methods: [plain]}
