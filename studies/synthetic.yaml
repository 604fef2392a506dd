# This tiny study trains on synthetic phantoms. It needs no data and no network.
title: A small study on synthetic phantoms
bundle: fundus_resnet_fas
settings: {frozen: true, hidden: 32, image_size: 32, epochs: 3, batch_size: 64, learning_rate: 0.01}
backbones: [resnet10t]
methods: [plain, fas]
attributes: [group]
seeds: [0, 1]
fractions: {values: [0.5], group: minority, methods: [plain]}
replicates: 200
