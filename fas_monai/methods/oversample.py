"""Oversampling of the smaller groups."""

from fas_monai.fairness.samplers import GroupBalancedSampler
from fas_monai.methods.base import Method, Samples, register


@register
class Oversample(Method):
    """Every group is drawn as often as the largest."""

    name = "oversample"

    def sampler(self, samples: Samples) -> GroupBalancedSampler:
        return GroupBalancedSampler(samples.groups.tolist(), seed=samples.seed)
