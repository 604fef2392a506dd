"""The causes that are tested by fitting new last layers: a shortcut, too few examples and wrong labels.

Each layer is cross-fitted by patient on the network's own features, so no row is scored by a layer that saw it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from fas_monai.audit.wording import count, number, with_interval
from fas_monai.stats.groups import UNKNOWN
from fas_monai.stats.logistic import Components, cross_entropy, fit_logistic, patient_folds
from fas_monai.stats.roc import observed, ratio
from fas_monai.tables.attributes import Attribute
from fas_monai.workflows.explain.evidence import (
    SMALLEST_SHARE,
    CauseTest,
    Evidence,
    ManifestRows,
    Question,
    Statistic,
    estimate,
)
from fas_monai.workflows.explain.weighted import difference, metric_of

_FOLDS = 5
_PRIORS = np.array([1.0, 3.0, 9.0])
_FEWEST_ROWS = 10
_PREDICTS_LABEL = 0.6  # The least AUC with which a shortcut predicts the label in training.
_SEEN_IN_FEATURES = 0.7  # The least AUC of a linear probe for it. Without this, a proxy of severity passes for one.
_FRACTIONS, _SUBSETS = (0.125, 0.5), 2
_SCARCE = 0.5  # A group is scarce with at most this share of the other's training images, or of its rarer class.
_NO_TRAINING = "An adapted run holds no training rows."


def _auc(score: np.ndarray, label: np.ndarray, rows: np.ndarray) -> float:
    return float(observed(score, label, np.flatnonzero(rows)).auc()[0])


def _mean(values: np.ndarray, rows: np.ndarray) -> Statistic:
    return lambda weights: ratio(weights[:, rows] @ values[rows], weights[:, rows].sum(axis=1))


class LastLayer:
    """Logistic regressions on the network's features. The arrays have a value for each row that has features."""

    def __init__(self, evidence: Evidence, cohort: ManifestRows) -> None:
        self.evidence, self.cohort, rows = evidence, cohort, cohort.encoded
        self.label, self.case = cohort.label[rows], cohort.case[rows]
        self.patient = np.unique(cohort.patient[rows], return_inverse=True)[1]
        self.design = np.c_[np.ones(len(rows)), Components.of(cohort.features, most=256).values]
        self.fold = patient_folds(self.patient, self.label, _FOLDS, np.random.default_rng([evidence.seed, 2]))

    def _cross_fitted(self, targets: np.ndarray, used: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Out-of-fold logits of several layers. Layer i is trained on the rows `used[i]`, with the prior `prior[i]`."""
        weights = (used[:, None] & (self.fold != np.arange(_FOLDS)[:, None])).reshape(-1, len(targets))
        priors = np.repeat(prior, _FOLDS)[:, None] * np.ones(self.design.shape[1])
        priors[:, 0] = 5
        logits = fit_logistic(self.design, targets, weights * 1.0, priors) @ self.design.T
        return logits.reshape(len(used), _FOLDS, -1)[:, self.fold, np.arange(len(targets))]

    @cached_property
    def _best(self) -> tuple[float, np.ndarray]:
        logits = self._cross_fitted(self.label, np.ones((len(_PRIORS), len(self.label)), bool), _PRIORS)
        best = cross_entropy(logits, self.label).sum(axis=1).argmin()
        return _PRIORS[best], logits[best]

    @property
    def logits(self) -> np.ndarray:
        return self._best[1]

    def members(self, attribute: str, group: str) -> np.ndarray:
        """A mask of the group's rows in the whole manifest."""
        column = self.cohort.columns[attribute]
        return column.codes == column.names.index(group)

    def _of_cases(self, values: np.ndarray, case: np.ndarray) -> np.ndarray:
        by_case = np.full(len(self.evidence.score), np.nan)
        by_case[case[case >= 0]] = values[case >= 0]
        return by_case

    def shortcuts(self, question: Question) -> Iterator[CauseTest]:
        if not self.cohort.trained.any():
            yield CauseTest("shortcut", "not tested", _NO_TRAINING)
            return
        others = [column for column in self.cohort.columns.values() if column.name != question.attribute]
        tests = [test for column in others if (test := self._shortcut(question, column))]
        yield from tests
        if not others:
            yield CauseTest("shortcut", "not tested", "The manifest has no other column, such as the camera.")
        elif not tests:
            names = ", ".join(column.name for column in others)
            text = f"None of these both predicts the label in training and varies within each class: {names}."
            yield CauseTest("shortcut", "does not fit", text)

    def _shortcut(self, question: Question, column: Attribute) -> CauseTest | None:
        """Test one column, or return None if it does not predict the label or hardly varies within a class.

        The column is made binary: a level is high-risk if its prevalence in training is above the overall one.
        """
        cohort, evidence, label = self.cohort, self.evidence, self.evidence.cases.label
        level, train = column.codes + 1, cohort.trained
        excess = np.bincount(level[train], cohort.label[train] - cohort.label[train].mean(), level.max() + 1)
        high_risk = (excess[level] > 0) * 1.0
        label_auc, case_high_risk = _auc(high_risk, cohort.label, train), self._of_cases(high_risk, cohort.case)
        # The effect on the score is measured within each group and class, so that neither can pass for it.
        cells = [rows[evidence.cases.ranked[rows] & (label[rows] == kind)] for rows in question.rows for kind in (0, 1)]
        cells = [rows for rows in cells if len(rows)]
        spread = [
            sum(len(rows) * case_high_risk[rows].var() for rows in cells if label[rows[0]] == kind) for kind in (0, 1)
        ]
        if not label_auc >= _PREDICTS_LABEL or min(spread) < _FEWEST_ROWS / 2:
            return None
        logits, threshold = evidence.on_logit_scale(evidence.score), evidence.on_logit_scale(evidence.threshold)
        covariation = sum((case_high_risk[rows] - case_high_risk[rows].mean()) @ logits[rows] for rows in cells)
        effect = covariation / sum(spread)
        high_risk = high_risk[cohort.encoded]
        probe_logits = self._cross_fitted(high_risk, np.ones((1, len(high_risk)), bool), _PRIORS[1:2])[0]
        probe_auc = float(np.nanmean([_auc(probe_logits, high_risk, self.label == kind) for kind in (0, 1)]))
        gaps = [
            difference(*(metric_of(question.metric, score, label, rows, threshold) for rows in question.rows[::-1]))
            for score in (logits, logits - effect * np.nan_to_num(case_high_risk - np.nanmean(case_high_risk)))
        ]
        text = (
            f"In training, {column.name} predicts the label with AUC {number(label_auc)}, and the features predict it "
            f"with AUC {number(probe_auc)} within each class. It moves the logit by {effect:+.2f}, and taking that out"
        )
        closed = evidence.resample(difference(*gaps))
        return question.judge(
            "shortcut", text, closed, column.name, holds=probe_auc >= _SEEN_IN_FEATURES and effect > 0
        )

    def _learning_curve(self, question: Question) -> list[Statistic]:
        """The worse group's AUC when a layer is trained on each fraction of its patients, and then on all of them.

        Every layer is also trained on all the other groups' patients.
        """
        in_group = self.members(question.attribute, question.worse)[self.cohort.encoded]
        random_rank = np.random.default_rng([self.evidence.seed, 3]).random((_SUBSETS, self.patient.max() + 1))
        used = np.concatenate([~in_group | (random_rank[:, self.patient] < fraction) for fraction in _FRACTIONS])
        logits = self._cross_fitted(self.label, used, np.full(len(used), self._best[0]))
        cases, label = np.intersect1d(question.rows[0], self.case), self.evidence.cases.label

        def mean_auc(layers: np.ndarray) -> Statistic:
            aucs = [metric_of("auc", self._of_cases(layer, self.case), label, cases) for layer in layers]
            return lambda weights: np.mean([auc(weights) for auc in aucs], axis=0)

        return [*map(mean_auc, np.split(logits, len(_FRACTIONS))), mean_auc(self.logits[None])]

    def too_few_examples(self, question: Question) -> CauseTest:
        if question.metric != "auc":
            return CauseTest("too few examples", "not tested", "The learning curve is that of the AUC.")
        if not self.cohort.trained.any():
            return CauseTest("too few examples", "not tested", _NO_TRAINING)
        names, cohort = (question.worse, question.better), self.cohort
        labels = [cohort.label[self.members(question.attribute, name) & cohort.trained] for name in names]
        rarer = [int(min(y.sum(), len(y) - y.sum())) for y in labels]
        text = (
            f"Training had {count(len(labels[0]), 'image')} of {names[0]} ({labels[0].sum():,} positive) and "
            f"{len(labels[1]):,} of {names[1]} ({labels[1].sum():,} positive)."
        )
        if rarer[0] > _SCARCE * rarer[1] and len(labels[0]) > _SCARCE * len(labels[1]):
            return CauseTest("too few examples", "does not fit", text)
        curve = self._learning_curve(question)
        points = [number(point(np.ones((1, len(self.evidence.score))))[0]) for point in curve]
        text += (
            f" With an eighth, a half and all of the patients of {names[0]}, a new last layer has AUC {points[0]}, "
            f"{points[1]} and {points[2]} for them. If that rise goes on, having eight times as many"
        )
        rise = self.evidence.resample(difference(curve[-1], curve[0]))
        return question.judge("too few examples", text, rise)

    def confident_errors(self, attribute: str, group: str) -> np.ndarray:
        """How far each row's logit lies beyond the median of the other class. It is positive for a confident error.

        The medians are those outside the group, and the group's logits are first shifted to the others' midpoint.
        """
        in_group, logits = self.members(attribute, group)[self.cohort.encoded], self.logits
        midpoints = [
            np.mean([logits[side & (self.label == kind)].mean() for kind in (0, 1)]) for side in (in_group, ~in_group)
        ]
        logits = logits - in_group * (midpoints[0] - midpoints[1])
        low, high = (np.median(logits[~in_group & (self.label == kind)]) for kind in (0, 1))
        return np.where(self.label == 1, low - logits, logits - high)

    def wrong_labels(self, question: Question) -> CauseTest:
        """Wrong labels mix the classes and leave the scores as they are.

        So the variance that is lost between the classes is gained within them. A fainter disease only loses it, and
        noisier images only gain it.
        """
        column = self.cohort.columns[question.attribute]
        in_group = self.members(question.attribute, question.worse)[self.cohort.encoded]
        others = ~in_group & (column.codes != UNKNOWN)[self.cohort.encoded]
        cells = [[side & (self.label == kind) for kind in (0, 1)] for side in (in_group, others)]
        if min(rows.sum() for side in cells for rows in side) < _FEWEST_ROWS:
            return CauseTest("wrong labels", "cannot tell", f"A class has fewer than {_FEWEST_ROWS} images.")
        errors, logits = (self.confident_errors(question.attribute, question.worse) > 0) * 1.0, self.logits

        def figures(weights: np.ndarray) -> np.ndarray:
            rate, mean, square = (
                np.array([[_mean(values, rows)(weights) for rows in side] for side in cells])
                for values in (errors, logits, logits**2)
            )
            half_distance = (mean[:, 1] - mean[:, 0]) / 2
            rate, within = rate.mean(axis=1), (square - mean**2).mean(axis=1)
            between = half_distance**2
            return np.c_[rate[0], rate[1], within[0] - within[1], between[1] - between[0], half_distance[0]]

        rate, others_rate, gained, lost, half_distance = self.evidence.resample(figures, self.patient).T
        excess, gain = estimate(rate - others_rate), estimate(gained)
        is_mixed = gain.low > 0 and 0.4 * lost[0] <= gain.value <= 2.5 * lost[0]
        text = (
            f"Averaged over the two classes, {rate[0]:.1%} of the images of {question.worse} are confident errors, "
            f"and {others_rate[0]:.1%} of the others: a difference of {with_interval(excess)}."
        )
        # This test measures no share of the gap, so it ranks after the causes that have one.
        test = CauseTest("wrong labels", "does not fit", text, weight=SMALLEST_SHARE)
        if not excess.low > 0:
            return test
        if estimate(half_distance).high < 0:
            return replace(test, result="fits", text=f"{text} Its classes may have been exchanged.", weight=1.0)
        if is_mixed:
            return replace(test, result="fits", text=f"{text} The model is as decisive there as elsewhere.")
        unlike = "noisier images" if gain.value > max(2.5 * lost[0], 0) else "a fainter disease"
        return replace(test, result="cannot tell", text=f"{text} Its scores look more like {unlike}.")
