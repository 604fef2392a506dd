"""The balance of FAS without its other terms."""

from typing import Any

from fas_monai.methods.base import register
from fas_monai.methods.fas import Weighting


@register
class Balance(Weighting):
    """Samples are weighted so that every group has the same mix of classes."""

    name, title = "balance", "the balance"

    def arguments(self) -> dict[str, Any]:
        return {"budget": 0.0, "balance": True}

    @property
    def balances_classes(self) -> bool:
        return True
