"""When FAS updates `beta` and the base weights. An update costs more than the rest of a step, so it is periodic."""

from typing import Any

import torch
from torch import Tensor, nn

from fas_monai.fairness.losses.collectives import several_processes

INTERVAL = 512


class Schedule(nn.Module):
    """An update is due after every `INTERVAL` samples, and sooner at the start: when their number has doubled."""

    seen: Tensor
    next_update: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("seen", torch.tensor(0))
        self.register_buffer("next_update", torch.tensor(0))
        # One process counts on the host, and writes to the buffers only when they are asked for.
        self._seen = self._next_update = 0
        self._unwritten = False

    def _write(self) -> None:
        if self._unwritten:
            self.seen.fill_(self._seen)
            self.next_update.fill_(self._next_update)
            self._unwritten = False

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._write()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._write()
        super()._load_from_state_dict(*args, **kwargs)
        self._seen, self._next_update = int(self.seen), int(self.next_update)

    def advance(self, samples: Any, *, every_step: bool) -> Tensor | bool:
        """Count a batch, and return whether an update is due.

        With several processes, only the device knows the size of the combined batch, and so the answer.
        """
        if not several_processes():
            self._seen, self._unwritten = self._seen + samples, True
            if self._seen < self._next_update and not every_step:
                return False
            self._next_update = self._seen + min(self._seen, INTERVAL)
            return True
        self._write()
        due = (self.seen.add_(samples) >= self.next_update) | every_step
        self.next_update.copy_(torch.where(due, self.seen + self.seen.clamp(max=INTERVAL), self.next_update))
        return due
