"""The names of an audit's files. A run's folder holds them too."""

REPORT = "report.html"
AUDIT_PLOTS = ("group_auc.svg", "crossed_auc.svg", "es_auc.svg", "roc.svg", "calibration.svg", "decision_curve.svg")
AUDIT_FILES = (REPORT, "metrics.csv", *AUDIT_PLOTS)
