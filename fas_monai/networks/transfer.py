"""One model for everyone, and a fine-tuned copy of it for each group."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from fas_monai.networks.classifier import Calibrated

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class GroupClassifier(Calibrated):
    """Scores each image with its group's copy once `branch` has been called. Group -1 gets the model for everyone."""

    def __init__(self, everyone: Calibrated, num_groups: int) -> None:
        super().__init__(everyone.design)
        self.everyone, self.branched = everyone, False
        shared = {id(everyone.backbone): everyone.backbone} if everyone.design.frozen else {}
        self.copies = nn.ModuleList(deepcopy(everyone, dict(shared)) for _ in range(num_groups))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.branched)

    def set_extra_state(self, state: Tensor) -> None:
        self.branched = bool(state)

    def branch(self) -> None:
        for copy in self.copies:
            copy.load_state_dict(self.everyone.state_dict())
        self.branched = True

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # A group's share of a batch can be one image, too few for batch statistics.
        for module in (self if self.branched else self.copies).modules():
            if isinstance(module, _BATCH_NORMS):
                module.eval()
        return self

    def forward(self, image: Tensor, group: Tensor) -> Tensor:
        if not self.branched:
            logit = self.everyone(image)
        else:
            logit = image.new_zeros(len(image), self.design.outputs, dtype=torch.float32)
            for code in group.unique().tolist():
                # The groups are on the host. A mask on the device would have to be counted there, and waited for.
                rows = (group == code).nonzero()[:, 0].to(image.device, non_blocking=image.is_cuda)
                with torch.set_grad_enabled(torch.is_grad_enabled() and code >= 0):
                    scored = (self.copies[code] if code >= 0 else self.everyone)(image.index_select(0, rows))
                logit = logit.index_copy(0, rows, scored)
            if self.training and not logit.requires_grad:
                logit = logit + 0 * list(self.copies[0].parameters())[-1].sum()
        return self.calibrated(logit)
