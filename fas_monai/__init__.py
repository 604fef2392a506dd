"""Fair Adaptive Scaling for MONAI. The names load on first use, so that an audit never imports torch."""

from typing import TYPE_CHECKING

from fas_monai.core.lazy import lazy_names
from fas_monai.runs.migrations.paths import moved_from

if TYPE_CHECKING:
    from fas_monai.audit import audit_predictions, compare_predictions
    from fas_monai.core.errors import InputError
    from fas_monai.fairness.datalist import add_groups
    from fas_monai.fairness.handlers import ESAUC, EquityScaled, FASHandler
    from fas_monai.fairness.losses import FASLossWrapper
    from fas_monai.fairness.metrics import EquityScaledMetric, ESAUCMetric, compute_es_auc
    from fas_monai.fairness.samplers import GroupBalancedSampler, GroupStratifiedBatchSampler
    from fas_monai.fairness.trainer import FASTrainer

__version__ = "0.2.0"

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
    "ESAUC": "fairness.handlers",
    "ESAUCMetric": "fairness.metrics",
    "EquityScaled": "fairness.handlers",
    "EquityScaledMetric": "fairness.metrics",
    "FASHandler": "fairness.handlers",
    "FASLossWrapper": "fairness.losses",
    "FASTrainer": "fairness.trainer",
    "GroupBalancedSampler": "fairness.samplers",
    "GroupStratifiedBatchSampler": "fairness.samplers",
    "InputError": "core.errors",
    "add_groups": "fairness.datalist",
    "audit_predictions": "audit",
    "compare_predictions": "audit",
    "compute_es_auc": "fairness.metrics",
}
_SOURCES = {name: f"{__name__}.{module}:{name}" for name, module in _MODULES.items()}

__getattr__ = lazy_names(__name__, _SOURCES | moved_from(__name__))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
