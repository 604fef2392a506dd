"""The ways to train, one in each file. docs/adding-a-method.md shows how to add one."""

from fas_monai.fairness.losses.baselines import GroupLoss
from fas_monai.methods.base import METHODS, Method, Samples, load_plugins, method_flags, register

from fas_monai.methods import plain, fas, balance, oversample, group_dro, adversarial, transfer  # isort: skip  # noqa: F401

__all__ = ["METHODS", "GroupLoss", "Method", "Samples", "load_plugins", "method_flags", "register"]
