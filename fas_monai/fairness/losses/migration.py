"""Brings the stored `state_dict` of `FASLossWrapper` to today's form."""

from typing import Any

import torch
from torch import Tensor

from fas_monai.fairness.losses.record import SOFT

_FIRST_BUFFERS = ("beta", "past_loss", "visited", "normaliser.")
_RENAMED = {
    "waiting": "samples_since_update",
    "away": "samples_absent",
    "giving_up.in_vain": "giving_up.failing_samples",
}


def migrate_loss(stored: dict[str, Any], prefix: str, current: dict[str, Tensor]) -> None:
    """Change the keys of `stored` under `prefix` in place. `current` is the loss's `state_dict` before loading."""
    for old, new in _RENAMED.items():
        if prefix + old in stored:
            stored[prefix + new] = stored.pop(prefix + old)
    _move_normaliser(stored, prefix)
    _add_running_statistics(stored, prefix, current)
    _add_soft_labels(stored, prefix, current)


def _move_normaliser(stored: dict[str, Any], prefix: str) -> None:
    """The normaliser's totals used to be buffers of the wrapper itself."""
    if f"{prefix}recent" in stored and f"{prefix}log_total" in stored:
        stored[f"{prefix}normaliser.mass"], stored[f"{prefix}normaliser.loss"] = stored.pop(f"{prefix}recent")
        stored[f"{prefix}normaliser.log_total"] = stored.pop(f"{prefix}log_total")


def _add_running_statistics(stored: dict[str, Any], prefix: str, current: dict[str, Tensor]) -> None:
    """Release 0.1 kept no scores, balance or schedule. They start empty, in the shapes that `current` has."""
    totals = stored.get(f"{prefix}record.totals")
    if totals is None or f"{prefix}record.pending" in stored:
        return
    # Its columns were the count, the loss and the histogram. The new ones lie before the histogram.
    blank = totals.new_zeros(*totals.shape[:2], current["record.totals"].shape[2] - totals.shape[2])
    totals = torch.cat([totals[..., :2], blank, totals[..., 2:]], dim=2)
    added = {
        name: torch.zeros_like(current[name]) for name in current if not name.startswith(("loss.", *_FIRST_BUFFERS))
    }
    added |= {"record.totals": totals, "record.pending": torch.zeros_like(totals), "record.counts": totals[..., 0]}
    added["base_weights"] = torch.ones_like(totals[..., 0])
    stored.update({prefix + name: tensor for name, tensor in added.items()})


def _add_soft_labels(stored: dict[str, Any], prefix: str, current: dict[str, Tensor]) -> None:
    """The record used to have no count of them."""
    for name in ("record.totals", "record.pending"):
        if (sums := stored.get(prefix + name)) is not None and sums.shape[2] + 1 == current[name].shape[2]:
            blank = torch.zeros_like(sums[..., :1])
            stored[prefix + name] = torch.cat([sums[..., :SOFT], blank, sums[..., SOFT:]], dim=2)
