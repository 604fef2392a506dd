"""Logit adjustment: in training, each group's own class frequencies are added to the logits."""

from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.fairness.losses.wrapped import LossFunction, is_one_of, option

_OF_LOGITS = (nn.BCEWithLogitsLoss, nn.CrossEntropyLoss, F.binary_cross_entropy_with_logits, F.cross_entropy)


def takes_logits(loss: LossFunction) -> bool:
    """Whether a loss is torch's cross-entropy of logits and hard labels, or says so by an attribute `takes_logits`.

    Values cannot tell logits from probabilities, and a subclass may take either, so nothing is guessed.
    """
    return bool(option(loss, "takes_logits", is_one_of(loss, _OF_LOGITS) and not option(loss, "label_smoothing")))


def logit_offsets(balance: Tensor, *, by_label: bool) -> Tensor:
    """The offsets of each group, from its weights P(class) / P(class | group).

    A softmax has a class for each output. `by_label`, each output has two: its negative and its positive.
    """
    log_weights = balance.log()
    return log_weights[:, ::2] - log_weights[:, 1::2] if by_label else -log_weights
