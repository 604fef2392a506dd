"""Brings the stored `state_dict` of `FASLossWrapper` to today's form."""

from typing import Any

import torch
from torch import Tensor

_FIRST_BUFFERS = ("beta", "past_loss", "visited", "normaliser.")


def migrate_loss(stored: dict[str, Any], prefix: str, own: dict[str, Tensor]) -> None:
    _gather_normaliser(stored, prefix)
    _add_slow_state(stored, prefix, own)


def _gather_normaliser(stored: dict[str, Any], prefix: str) -> None:
    """Its totals were buffers of the wrapper itself."""
    if f"{prefix}recent" in stored and f"{prefix}log_total" in stored:
        stored[f"{prefix}normaliser.mass"], stored[f"{prefix}normaliser.loss"] = stored.pop(f"{prefix}recent")
        stored[f"{prefix}normaliser.log_total"] = stored.pop(f"{prefix}log_total")


def _add_slow_state(stored: dict[str, Any], prefix: str, own: dict[str, Tensor]) -> None:
    """Release 0.1 kept no scores, balance or schedule. They start empty, in the shapes of the module's `own` state."""
    totals = stored.get(f"{prefix}record.totals")
    if totals is None or f"{prefix}record.pending" in stored:
        return
    # Its columns were the count, the loss and the histogram. The new ones lie before the histogram.
    blank = totals.new_zeros(*totals.shape[:2], own["record.totals"].shape[2] - totals.shape[2])
    totals = torch.cat([totals[..., :2], blank, totals[..., 2:]], dim=2)
    added = {name: torch.zeros_like(own[name]) for name in own if not name.startswith(("loss.", *_FIRST_BUFFERS))}
    added |= {"record.totals": totals, "record.pending": torch.zeros_like(totals), "record.counts": totals[..., 0]}
    added["base_weights"] = torch.ones_like(totals[..., 0])
    stored.update({prefix + name: tensor for name, tensor in added.items()})
