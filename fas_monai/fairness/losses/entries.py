"""Sorts a batch's losses into the classes within which groups are compared and balanced."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.fairness.losses.wrapped import LossFunction, Values, as_rows, is_one_of, row_means

_BINARY = (nn.BCEWithLogitsLoss, nn.BCELoss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
_REGRESSION = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
_REGRESSION_FUNCTIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss)


class Entries(NamedTuple):
    """Tensors of one shape, (samples,) or (samples, entries).

    A multi-label sample has an entry for each label, and any other has one. Only `losses` has a gradient.
    """

    losses: Tensor
    labelled: Tensor | None  # the share of the entry's values that have a label, or None for all
    known_losses: Tensor  # not finite where there is no label
    counted: Tensor  # whether it has a label and a finite loss
    finite_losses: Tensor  # in float32, and zero where it does not count
    class_index: Tensor  # in a multi-label batch, label j has the classes 2 * j and 2 * j + 1
    classes: int  # the number of class indices
    scores: Tensor  # the margin of its class's score over the other classes' scores
    by_label: bool  # if so, `scores` is the label's logit, and the margin of a negative is minus that
    not_a_class: Tensor | None  # whether its target is no valid class, as in regression
    targets: Tensor  # the label, or the probability of its class: soft unless it is a whole number

    @property
    def width(self) -> int:
        """How many entries a sample has."""
        return self.losses.shape[1:].numel()


def _by_label(loss: LossFunction, scores: Tensor, y: Tensor) -> tuple[Tensor, int, Tensor, Tensor | None]:
    labels, positive = y.shape[1:].numel(), y >= 0.5
    class_index = positive if labels == 1 else positive + torch.arange(0, 2 * labels, 2, device=y.device)
    not_a_class = None if is_one_of(loss, _BINARY) else y != y.clamp(0, 1)
    # The record reads the scores later, when the network may have written over its output.
    return class_index, 2 * labels, scores.clone(), not_a_class


def _by_class(scores: Tensor, y: Tensor) -> tuple[Tensor, int, Tensor, Tensor, Tensor]:
    classes = scores.shape[1]
    if y.shape[1] == 1:
        class_index = y.long().clamp(0, classes - 1)
        not_a_class, targets = class_index != y, class_index
    else:
        class_index = y.float().argmax(dim=1, keepdim=True).clamp(max=classes - 1)
        not_a_class = (y.sum(dim=1, keepdim=True) - 1).abs() > 0.01
        targets = y.amax(dim=1, keepdim=True)
    margins = (scores.gather(1, class_index) - scores.mean(dim=1, keepdim=True)) * (classes / max(classes - 1, 1))
    return class_index, classes, margins, not_a_class, targets


def shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.reshape(like.shape)


def sort_into_classes(loss: LossFunction, values: Values) -> Entries:
    losses, labelled, scores, y = values
    has_label = labelled
    classless = scores.ndim > 2 or is_one_of(loss, _REGRESSION + _REGRESSION_FUNCTIONS)
    by_label = not classless and y.numel() == scores.numel() == losses.numel()
    if not by_label and losses.numel() > len(losses):
        losses = row_means(values)
        if labelled is not None:
            has_label, labelled = labelled.any(dim=1, keepdim=True), labelled.float().mean(dim=1, keepdim=True)
    with torch.no_grad():
        if classless:
            class_index, classes = torch.zeros_like(losses, dtype=torch.long), 1
            scores, not_a_class, targets = torch.zeros_like(losses), None, class_index
        elif by_label:
            targets = y = shaped(y, losses)
            class_index, classes, scores, not_a_class = _by_label(loss, shaped(scores, losses), y)
        else:
            class_index, classes, *parts = _by_class(as_rows(scores), as_rows(y))
            class_index, scores, not_a_class, targets = (shaped(part, losses) for part in (class_index, *parts))
        known_losses = losses.detach() if has_label is None else losses / has_label
        finite_losses = known_losses.nan_to_num(0, 0, 0)
        counted = finite_losses == known_losses
        if by_label and not_a_class is not None:
            # A loss that does its own masking marks a missing label with -1, and gives it a loss of zero.
            counted &= (y >= 0) | (losses != 0)
    return Entries(
        losses,
        labelled,
        known_losses,
        counted,
        finite_losses.float(),
        class_index,
        classes,
        scores.float(),
        by_label,
        not_a_class,
        targets,
    )
