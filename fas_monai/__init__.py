"""Fair Adaptive Scaling for MONAI. The names load on first use, so that an audit never imports torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fas_monai.audit import audit_predictions, compare_predictions
    from fas_monai.data.datalist import add_groups
    from fas_monai.data.samplers import GroupBalancedSampler, GroupStratifiedBatchSampler
    from fas_monai.errors import InputError
    from fas_monai.handlers import ESAUC, EquityScaled, FASHandler
    from fas_monai.losses import FASLossWrapper
    from fas_monai.metrics import EquityScaledMetric, ESAUCMetric, compute_es_auc
    from fas_monai.trainer import FASTrainer

__version__ = "0.1.0"

__all__ = [
    "ESAUC",
    "ESAUCMetric",
    "EquityScaled",
    "EquityScaledMetric",
    "FASHandler",
    "FASLossWrapper",
    "FASTrainer",
    "GroupBalancedSampler",
    "GroupStratifiedBatchSampler",
    "InputError",
    "add_groups",
    "audit_predictions",
    "compare_predictions",
    "compute_es_auc",
]

_MODULES = {
    "ESAUC": "handlers",
    "ESAUCMetric": "metrics",
    "EquityScaled": "handlers",
    "EquityScaledMetric": "metrics",
    "FASHandler": "handlers",
    "FASLossWrapper": "losses",
    "FASTrainer": "trainer",
    "GroupBalancedSampler": "data.samplers",
    "GroupStratifiedBatchSampler": "data.samplers",
    "InputError": "errors",
    "add_groups": "data.datalist",
    "audit_predictions": "audit",
    "compare_predictions": "audit",
    "compute_es_auc": "metrics",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
