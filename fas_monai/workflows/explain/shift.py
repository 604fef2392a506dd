"""Shifted scores: two groups have equally good ROC curves, but the threshold gives them different operating points."""

from dataclasses import replace

import numpy as np

from fas_monai.audit.findings import are_decisions
from fas_monai.stats.roc import Curves, Ranking
from fas_monai.workflows.explain.evidence import CauseTest, Evidence, Question, Statistic, estimate
from fas_monai.workflows.explain.weighted import difference, metric_of

# A case mix or a shortcut shifts the scores too. One that closes half of the gap is named first.
_LARGEST_WEIGHT = 0.5


def shifted_scores(evidence: Evidence, question: Question) -> CauseTest:
    """Give each group the threshold at which the other error rate is that of both, and see what is left of the gap."""
    if question.metric == "auc":
        return CauseTest("shifted scores", "does not fit", "A shift of a group's scores leaves its AUC as it is.")
    if are_decisions(evidence.score):
        return CauseTest("shifted scores", "not tested", "It needs the model's scores, and these are its decisions.")
    label, threshold = evidence.cases.label, evidence.threshold
    other = "specificity" if question.metric == "sensitivity" else "sensitivity"
    everyone = np.ones((1, len(label)))
    target = float(metric_of(other, evidence.score, label, np.concatenate(question.rows), threshold)(everyone)[0])
    score = np.nan_to_num(evidence.score, nan=np.inf)
    # Specificity at a given sensitivity is the same sum with the classes exchanged.
    oriented = (score, label) if question.metric == "sensitivity" else (-score, 1 - label)

    def aligned(rows: np.ndarray) -> Statistic:
        ranking = Ranking(oriented[0], oriented[1], rows)
        return lambda weights: (curves := Curves(ranking, weights)).sensitivity(curves.threshold_at(max(target, 1e-3)))

    remaining = difference(aligned(question.rows[1]), aligned(question.rows[0]))
    closed = question.draws - evidence.resample(remaining)
    if np.isnan(estimate(closed).low):
        return CauseTest("shifted scores", "cannot tell", "One of the two groups has too few cases of a class.")
    text = f"Moving each group's threshold to a {other} of {target:.2f}"
    test = question.judge("shifted scores", text, closed)
    return replace(test, weight=min(test.weight, _LARGEST_WEIGHT))
