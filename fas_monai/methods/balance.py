"""The balance of FAS without its other terms."""

from typing import Any

from fas_monai.methods.base import register
from fas_monai.methods.fas import Weighting


@register
class Balance(Weighting):
    """The network is kept from learning each group's mix of classes."""

    name, title = "balance", "the balance"

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"budget": 0.0, "balance": True}

    @property
    def balances_classes(self) -> bool:
        return True
