"""Sorts a batch's losses into the classes within which groups are compared and balanced."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fas_monai.losses.wrapped import LossFunction, Values, as_rows, function_of, row_means

_BINARY = (nn.BCEWithLogitsLoss, nn.BCELoss, F.binary_cross_entropy_with_logits, F.binary_cross_entropy)
_REGRESSION = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
_REGRESSION_FUNCTIONS = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.poisson_nll_loss)


class Entries(NamedTuple):
    """Tensors of shape (samples, entries). A multi-label sample has an entry for each label, and any other has one."""

    losses: Tensor  # with their gradient
    labelled: Tensor | None  # the share of the entry's values that have a label, or None for all
    counted: Tensor  # whether it has a label and a finite loss
    finite_losses: Tensor  # detached, in float32, and zero where it does not count
    cells: Tensor  # its class. Each entry has classes of its own
    classes: int  # of all the entries together
    margins: Tensor  # how far the score of its class is above the others
    strays: Tensor | None  # whether its target is no class after all, as in regression


def _is_one_of(loss: LossFunction, kinds: tuple) -> bool:
    return function_of(loss) in kinds or type(loss) in kinds


def _by_label(loss: LossFunction, scores: Tensor, y: Tensor) -> tuple[Tensor, int, Tensor, Tensor | None]:
    labels, positive = y.shape[1], y >= 0.5
    cells = positive if labels == 1 else positive + torch.arange(0, 2 * labels, 2, device=y.device)
    strays = None if _is_one_of(loss, _BINARY) else y != y.clamp(0, 1)
    return cells, 2 * labels, scores.where(positive, -scores), strays


def _by_class(scores: Tensor, y: Tensor) -> tuple[Tensor, int, Tensor, Tensor | None]:
    classes = scores.shape[1]
    if y.shape[1] == 1:
        cells = y.long().clamp(0, classes - 1)
        strays = cells != y
    else:
        cells = y.float().argmax(dim=1, keepdim=True).clamp(max=classes - 1)
        strays = (y.sum(dim=1, keepdim=True) - 1).abs() > 0.01
    margins = (scores.gather(1, cells) - scores.mean(dim=1, keepdim=True)) * (classes / max(classes - 1, 1))
    return cells, classes, margins, strays


def sort_into_classes(loss: LossFunction, values: Values) -> Entries:
    losses, labelled = values.losses, values.labelled
    scores, y = as_rows(values.y_pred.detach()), as_rows(values.y)
    classless = values.y_pred.ndim > 2 or _is_one_of(loss, _REGRESSION + _REGRESSION_FUNCTIONS)
    by_label = not classless and y.shape == scores.shape == losses.shape
    if not by_label and losses.shape[1] > 1:
        losses = row_means(values)
        labelled = None if labelled is None else labelled.float().mean(dim=1, keepdim=True)
    with torch.no_grad():
        if classless:
            cells, classes = torch.zeros_like(losses, dtype=torch.long), 1
            margins, strays = torch.zeros_like(losses), None
        else:
            cells, classes, margins, strays = _by_label(loss, scores, y) if by_label else _by_class(scores, y)
        finite_losses = losses.nan_to_num(0, 0, 0)
        counted = finite_losses == losses
        if labelled is not None:
            counted.logical_and_(labelled)
        if by_label and strays is not None:
            # A loss that does its own masking marks a missing label with -1, and gives it a loss of zero.
            counted &= (y >= 0) | (losses != 0)
    return Entries(losses, labelled, counted, finite_losses.float(), cells, classes, margins.float(), strays)
