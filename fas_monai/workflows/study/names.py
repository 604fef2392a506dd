"""What a study's report calls its methods and metrics."""

from fas_monai.audit.wording import NAMES
from fas_monai.workflows.study.scoring import AT_THRESHOLD, KAPPA, MEAN_GROUP_AUC, SENSITIVITY_RANGE

TITLES = NAMES | {
    MEAN_GROUP_AUC: "Groups' mean AUC",
    KAPPA: "Quadratic kappa",
    SENSITIVITY_RANGE: "Gap in sensitivity",
}
_METHODS = {
    "plain": "plain training",
    "fas": "FAS",
    "oversample": "oversampling",
    "group_dro": "group DRO",
    "adversarial": "adversarial training",
    "transfer": "transfer learning",
}


def method_name(method: str) -> str:
    """A name that the study's file gave stays as it is."""
    return _METHODS.get(method, method)


def metric_name(metric: str, group: str = "") -> str:
    """Within a sentence.

    >>> metric_name("es_auc"), metric_name("sensitivity", "female")
    ('ES-AUC', 'sensitivity for female')
    """
    title = TITLES[metric]
    return (title if title[1].isupper() else title[0].lower() + title[1:]) + f" for {group}" * bool(group)


def change(metric: str, difference: float, low: float, high: float) -> str:
    """
    >>> change("sensitivity", 0.12, -0.01, 0.25)
    '+12 points (95% CI -1 to +25)'
    """
    form, scale, unit = ("+z.0f", 100, " points") if metric in AT_THRESHOLD else ("+z.3f", 1, "")
    return f"{scale * difference:{form}}{unit} (95% CI {scale * low:{form}} to {scale * high:{form}})"
