# A camera gives the label away in the majority of ODIR-5K. Plant the gap, and then run the study:
#   python -m benchmarks.planted_gaps DATA/odir5k/manifest.csv shortcut runs/planted
#   fas-monai study studies/planted_shortcut.yaml --data runs --out runs/shortcut
title: A planted shortcut
note: >-
  The gap is planted in real ODIR-5K photographs. A second camera gives red-free images, and in the majority
  it takes most positive patients and few negative ones.
  The minority is a random tenth of the patients. Each held-out image is scored once by each group's rule.
bundle: fundus_resnet_fas
settings:
  manifest: planted/shortcut.csv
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
  - {name: ceiling, method: plain, manifest: planted/shortcut_ceiling.csv}
attributes: [planted_group]
seeds: [0, 1, 2, 3, 4]
