"""From a table of predictions to figures with intervals, and from those to a report. Nothing here imports torch."""

from fas_monai.audit.comparison import compare_predictions
from fas_monai.audit.single import audit_predictions

__all__ = ["audit_predictions", "compare_predictions"]
