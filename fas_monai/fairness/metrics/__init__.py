"""MONAI metrics over `fas_monai.stats`."""

from fas_monai.fairness.metrics.equity_scaled import EquityScaledMetric
from fas_monai.fairness.metrics.es_auc import ESAUCMetric, compute_es_auc

__all__ = ["ESAUCMetric", "EquityScaledMetric", "compute_es_auc"]
