"""A user's own network, with the calibration and the threshold that every trained model has."""

from torch import Tensor, nn

from fas_monai.networks.classifier import Calibrated, Design


class OwnClassifier(Calibrated):
    """`network` gives a logit for each output. For one output it may give two: the negative and the positive."""

    __jit_unused_properties__ = ("head",)

    def __init__(self, network: nn.Module, design: Design) -> None:
        super().__init__(design)
        self.network, self.has_one_output = network, design.outputs == 1

    @property
    def head(self) -> nn.Linear | None:
        return None if self.design.head is None else self.network.get_submodule(self.design.head)  # type: ignore[return-value]

    def forward(self, image: Tensor) -> Tensor:
        views = 1 if self.training else self.views
        logits = self.network(image)
        for view in range(1, views):
            logits = logits + self.network(image.rot90(view * 4 // views, [2, 3]))
        if self.has_one_output and logits.shape[1] == 2:
            logits = logits[:, 1:] - logits[:, :1]
        return self.calibrated(logits / views)
