"""MONAI metrics over `fas_monai.stats`."""

from fas_monai.metrics.es_auc import ESAUCMetric, compute_es_auc

__all__ = ["ESAUCMetric", "compute_es_auc"]
