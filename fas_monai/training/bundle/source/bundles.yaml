# The shipped bundles. After a change here or to a flag, run: python -m fas_monai.training.bundle.generate
# `image_kind` names a class of fas_monai/images/kinds. `training_kind` lets train.json choose it by the manifest.
# `flags` go to the top of train.json. `defaults` has those that depend on other flags, as `Recipe` reads them.

fundus_resnet_fas: &fundus
  network: 2D ResNet18
  image_kind: fundus
  detects: diabetic retinopathy
  images: fundus photographs
  start: &from_imagenet "It starts from ImageNet weights: the hub's, or `--weights FILE`. `--pretrained false` uses none."
  flags: {spatial_dims: 2, backbone: resnet18, batch_size: 16, learning_rate: 0.001}
  defaults:
    always: {image_size: [320, 320], epochs: 8, views: 4, freeze_early: true}
    resnet18: {epochs: 7, freeze_early: false}
    frozen: {epochs: 8, views: 1, freeze_early: true}
    phantoms: {image_size: [64, 64], epochs: 8, views: 1, freeze_early: true}
  augment:
    - {_target_: RandSpatialCropd, keys: image, roi_size: "$max(int(0.8 * @settings.image_size[0]), 128)"}
    - {_target_: RandFlipd, keys: image, prob: 0.5, spatial_axis: 1}
    - {_target_: RandRotate90d, keys: image, prob: 0.75}
    - {_target_: RandScaleIntensityd, keys: image, prob: 1.0, factors: 0.2}
  gpu: &fundus_gpu
    {image_size: [512, 512], epochs: 30, batch_size: 32, learning_rate: 0.0005, freeze_early: false, views: 4, num_workers: 8}
  meaning: The retina's local contrast
  input:
    format: local contrast
    modality: OP
    num_channels: 3
    value_range: [-8, 8]
    channel_def: {"0": red, "1": green, "2": blue}

fundus_densenet_fas:
  <<: *fundus
  network: 2D DenseNet121
  flags: {spatial_dims: 2, backbone: densenet121, batch_size: 16, learning_rate: 0.001, views: 1, freeze_early: true}
  defaults:
    always: {image_size: [320, 320], epochs: 6}
    phantoms: {image_size: [64, 64], epochs: 4}
  gpu: {<<: *fundus_gpu, batch_size: 16}

general_resnet_fas:
  network: 2D ResNet18
  image_kind: general
  detects: a finding of your choice
  images: 2D images, such as dermoscopy or radiographs
  start: *from_imagenet
  flags: {spatial_dims: 2, backbone: resnet18, batch_size: 32, learning_rate: 0.001, views: 1, freeze_early: true}
  defaults:
    always: {image_size: [112, 112], epochs: 6}
    phantoms: {image_size: [64, 64], epochs: 8}
  # Nothing is mirrored or turned on its side, since in a radiograph left and right, and up and down, have a meaning.
  augment:
    - {_target_: RandRotated, keys: image, prob: 0.5, range_x: 0.26}
    - {_target_: RandSpatialCropd, keys: image, roi_size: "$[side * 6 // 7 for side in @settings.image_size]"}
    - {_target_: RandScaleIntensityd, keys: image, prob: 1.0, factors: 0.15}
  gpu: {image_size: [448, 448], epochs: 20, learning_rate: 0.0005, freeze_early: false, num_workers: 8}
  meaning: The whole image in its own colours, from 0 to 1
  input:
    format: colour
    modality: n/a
    num_channels: 3
    value_range: [0, 1]
    channel_def: {"0": red, "1": green, "2": blue}

oct_resnet_fas: &oct
  network: 3D ResNet18
  image_kind: oct_volume
  training_kind:
    _target_: fas_monai.training.bundle.oct_kind
    manifest: "@manifest"
    dataset_dir: "@dataset_dir"
    image_column: "@image_column"
    encoding: "@encoding"
  detects: diabetic retinopathy
  images: OCT volumes
  start: |-
    It starts from ImageNet weights, inflated to 3D: the hub's, or `--weights FILE`. `--pretrained false` uses none.
    Given a manifest of single B-scans, it trains the 2D network on those instead, at a size of 128 x 256.
  flags: &oct_flags {backbone: resnet18, views: 1, freeze_early: true}
  defaults:
    always:
      {image_size: [32, 64, 64], epochs: 12, pretrained: true, preprocess: retina, spatial_dims: 3, batch_size: 8, learning_rate: 0.0003}
    bscan: {image_size: [128, 256], epochs: 5, preprocess: null, spatial_dims: 2, batch_size: 16, learning_rate: 0.0005}
    slices: {image_size: [128, 256]}
    # A synthetic volume has nothing to crop, and the search for its retina would take a minute.
    phantoms: {image_size: [32, 32, 32], epochs: 4, pretrained: null, preprocess: contrast}
    phantoms+slices: {image_size: [32, 32], preprocess: retina}
    phantoms+bscan: {image_size: [48, 64]}
  augment:
    - {_target_: RandFlipd, _disabled_: &in_2d "$@settings.spatial_dims == 2", keys: image, prob: 0.5, spatial_axis: 0}
    - {_target_: RandFlipd, _disabled_: *in_2d, keys: image, prob: 0.5, spatial_axis: 2}
    - {_target_: RandScaleIntensityd, _disabled_: *in_2d, keys: image, prob: 1.0, factors: 0.1}
    # Devices differ in their scale along each axis, in their tone curve and in their speckle.
    - _target_: RandAffined
      _disabled_: &in_3d "$@settings.spatial_dims == 3"
      keys: image
      prob: 0.9
      scale_range: [0.3, 0.3]
      shear_range: [0.15, 0]
      padding_mode: border
    - {_target_: RandAdjustContrastd, _disabled_: *in_3d, keys: image, prob: 0.8, gamma: [0.6, 1.5]}
    - {_target_: RandGaussianNoised, _disabled_: *in_3d, keys: image, prob: 0.5, std: 0.3}
    - {_target_: RandFlipd, _disabled_: *in_3d, keys: image, prob: 0.5, spatial_axis: 1}
  gpu: {image_size: [128, 200, 200], epochs: 40, batch_size: 4, accumulate: 2, learning_rate: 0.0002, num_workers: 8}
  gpu_for_bscans: {image_size: [256, 512], epochs: 20, batch_size: 16}
  meaning: B-scans, rows and columns, standardised
  input:
    format: standardised intensity
    modality: OPT
    num_channels: 1
    value_range: []
    channel_def: {"0": reflectance}

oct_densenet_fas:
  <<: *oct
  network: 3D DenseNet121
  flags: {<<: *oct_flags, backbone: densenet121}
