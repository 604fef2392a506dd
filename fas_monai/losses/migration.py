"""Brings a stored `state_dict` of `FASLossWrapper` to today's form."""

from typing import Any

import torch
from torch import Tensor

from fas_monai.losses.record import COUNT, HISTOGRAM, MARGIN

_FIRST_BUFFERS = ("beta", "past_loss", "visited", "normaliser.")


def migrate(stored: dict[str, Any], prefix: str, own: dict[str, Tensor]) -> None:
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
    blank = totals.new_zeros(*totals.shape[:2], HISTOGRAM - MARGIN)
    totals = torch.cat([totals[..., :MARGIN], blank, totals[..., MARGIN:]], dim=2)
    added = {name: torch.zeros_like(own[name]) for name in own if not name.startswith(("loss.", *_FIRST_BUFFERS))}
    added |= {"record.totals": totals, "record.pending": torch.zeros_like(totals), "record.counts": totals[..., COUNT]}
    added["base_weights"] = torch.ones_like(totals[..., COUNT])
    stored.update({prefix + name: tensor for name, tensor in added.items()})
