"""From a gap between groups to its likeliest cause. Only `runs` and `maps`, which need the network, import torch."""
