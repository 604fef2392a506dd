"""A copy of a convolutional backbone that scores faster on a CPU. It keeps the layers' names, and has no gradient."""

from collections.abc import Iterator
from copy import copy, deepcopy
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from fas_monai.networks.classifier import Classifier
from fas_monai.networks.ensemble import Ensemble, members_of


class _PackedConv2d(nn.Conv2d):
    """Keeps its weights in oneDNN's blocked layout, into which `nn.Conv2d` converts them at every call.

    It calls the two operators that `torch.compile` uses for this, since compiling would need a C++ compiler.
    """

    def __init__(self, conv: Any) -> None:
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        super().__init__(conv.in_channels, conv.out_channels, *geometry, device="meta")
        self.weight, self.bias = conv.weight, conv.bias
        self._packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        geometry = self.padding, self.stride, self.dilation, self.groups
        if self._packed is None:
            self._packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, input.shape)
        return torch.ops.mkldnn._convolution_pointwise(input, self._packed, self.bias, *geometry, "none", [], "")


def _consecutive(module: nn.Module) -> Iterator[tuple[str, str]]:
    """The names of children of which the first is known to feed the second alone."""
    from timm.models import resnet

    if type(module) is nn.Sequential:
        yield from pairwise(module._modules)
    elif type(module) in (resnet.ResNet, resnet.BasicBlock, resnet.Bottleneck):
        yield from ((f"conv{number}", f"bn{number}") for number in (1, 2, 3) if hasattr(module, f"bn{number}"))


def can_optimise(network: nn.Module) -> bool:
    """Whether it is one of our 2D convolutional networks. A transformer's copy would only double its memory."""
    network = members_of(network)[0]
    if type(network) is not Classifier or not torch.backends.mkldnn.is_available():
        return False
    return any(isinstance(module, nn.BatchNorm2d) for module in network.backbone.modules())


def optimised_backbone(network: Classifier | Ensemble) -> nn.Module:
    """Batch normalisation is folded into the convolutions before it, and their weights are packed."""
    if isinstance(network, Ensemble):
        return nn.ModuleList(map(optimised_backbone, network.members))
    backbone = deepcopy(network.backbone).eval().requires_grad_(False)
    for module in list(backbone.modules()):
        for first, second in list(_consecutive(module)):
            conv, norm = getattr(module, first), getattr(module, second)
            if type(conv) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(module, first, fuse_conv_bn_eval(conv, norm))
                setattr(module, second, nn.Identity())
    for name, conv in list(backbone.named_modules()):
        if type(conv) is nn.Conv2d and conv.padding_mode == "zeros" and not isinstance(conv.padding, str):
            backbone.set_submodule(name, _PackedConv2d(conv))
    return backbone


def with_backbone(network: Classifier | Ensemble, backbone: Any) -> Classifier | Ensemble:
    """A network that shares all else with this one, so that a new head or calibration acts on both."""
    twin = copy(network)
    if isinstance(network, Ensemble):
        twin._modules = network._modules | {"members": nn.ModuleList(map(with_backbone, network.members, backbone))}
    else:
        twin._modules = network._modules | {"backbone": backbone}
    return twin
