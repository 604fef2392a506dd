"""From the local patients' logits and features to each output's new layer, calibration and threshold."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from fas_monai.audit.wording import number
from fas_monai.core.errors import InputError
from fas_monai.runs.decisions import DecisionRule
from fas_monai.stats.floor import sensitivity_floor
from fas_monai.stats.power import auc_variance, patients_by_class, score_interval
from fas_monai.stats.roc import observed
from fas_monai.tables.tasks import Task
from fas_monai.tables.tasks.calibration import fit_platt
from fas_monai.tables.units import Units
from fas_monai.workflows.adapt.refit import FEWEST_PATIENTS, Correction, refit


@dataclass(frozen=True)
class Local:
    """The rows to learn from. `logits` are the old model's, and NaN for an ungradable image."""

    logits: np.ndarray
    features: np.ndarray
    targets: np.ndarray
    units: Units

    def known(self, output: int) -> np.ndarray:
        return ~np.isnan(self.targets[:, output] + self.logits[:, output])

    def patients(self, output: int) -> tuple[int, int]:
        """The numbers of patients with a gradable negative case and with a positive one, in the threshold's unit."""
        labelled = ~np.isnan(self.targets[:, output])
        if not labelled.any():
            return 0, 0
        units = self.units.take(labelled)
        gradable = ~np.isnan(units.scores(self.logits[labelled, output]))
        return patients_by_class(units.labels(self.targets[labelled, output])[gradable], units.patients()[gradable])

    def auc(self, logits: np.ndarray, output: int) -> tuple[float, float, float]:
        """The AUC over images, and the ends of its 95% interval."""
        known, label = self.known(output), self.targets[:, output]
        negative, positive = patients_by_class(label[known], self.units.patient[known])
        auc = observed(logits[:, output], label, np.flatnonzero(known)).auc()[0]
        low, high = score_interval(auc, auc_variance(positive, negative))
        return auc, low, high

    def has_enough(self, output: int) -> bool:
        return min(self.patients(output)) >= FEWEST_PATIENTS


@dataclass(frozen=True)
class Fit:
    """A correction for each output, and the slopes and intercepts that calibrate the corrected logits."""

    corrections: list[Correction]
    calibration: np.ndarray
    cross_fitted: np.ndarray

    def __call__(self, logits: np.ndarray, features: np.ndarray) -> np.ndarray:
        """The new model's logits."""
        corrected = np.transpose(
            [correction(old, features) for correction, old in zip(self.corrections, logits.T, strict=True)]
        )
        return corrected * self.calibration[0] + self.calibration[1]


def check_enough(local: Local, output: int, withheld: str) -> None:
    """Refuse too few patients, or an AUC below chance. `withheld` is a sentence on the images without a result."""
    negative, positive = local.patients(output)
    if not local.has_enough(output):
        rule = " A patient with any positive image is positive." * (local.units.unit == "patient")
        raise InputError(
            f"Adapting needs {FEWEST_PATIENTS} patients or more in each class, and these are {positive:,} positive "
            f"and {negative:,} negative.{rule} Label more patients: about 50 in all do well. {withheld}".strip()
        )
    auc, _, high = local.auc(local.logits, output)
    if high < 0.5:
        raise InputError(
            f"The model's AUC on these patients is {number(auc)}, surely worse than chance. Check --label_column and "
            "--positive, since the labels may be read the wrong way round. If they are right, the model fails at this "
            "site in a way that adapting cannot mend: train one with the site's images."
        )


def check_test_rows(units: Units, labels: np.ndarray) -> None:
    """Refuse a test split that lacks a class, and so has no AUC."""
    labelled = ~np.isnan(labels)
    if len(labels) and (not labelled.any() or len(set(units.take(labelled).labels(labels[labelled]))) < 2):
        raise InputError(
            f"The test split needs a positive and a negative {units.unit} for the report. Enlarge it, or learn from "
            "every row with --split all."
        )


def sources(main_output: int, grades: int, outputs: int) -> list[int]:
    """For each output, the one whose correction it takes. The first outputs are `grades`."""
    return [main_output if output < grades else output for output in range(outputs)]


def fit_outputs(local: Local, task: Task, to_old: np.ndarray, seed: int) -> Fit:
    """Grades all take the referral's correction, since the rarer ones have too few cases. A finding has its correction.

    `to_old` has the slope and the intercept that turn each of `local.logits` into the old calibrated logit. An output
    with too few cases keeps that calibration, and among grades moves as the referral does.
    """
    scored, main_output, outputs = ~np.isnan(local.logits[:, 0]), task.main_view.output, range(task.outputs)
    logits, features, targets = local.logits[scored], local.features[scored], local.targets[scored].astype(float)
    source = sources(main_output, task.ordered_outputs, task.outputs)
    fitted = {
        output: refit(features, logits[:, output], targets[:, output], local.units.patient[scored], seed)
        if local.has_enough(output) and features.shape[1]
        else Correction.none(*features.shape)
        for output in set(source)
    }
    corrections, cross_fitted = [fitted[output] for output in source], local.logits.copy()
    cross_fitted[scored] = np.transpose(
        [correction.cross_fitted(old) for correction, old in zip(corrections, logits.T, strict=True)]
    )
    platt = {
        output: fit_platt(cross_fitted[local.known(output), output], local.targets[local.known(output), output])
        for output in filter(local.has_enough, outputs)
    }
    source_platt = np.transpose([platt.get(output, (1.0, 0.0)) for output in source])
    fallback = source_platt * to_old[0] + to_old * [[0], [1]]
    calibration = np.transpose([platt.get(output, fallback[:, output]) for output in outputs])
    return Fit(corrections, calibration, cross_fitted * calibration[0] + calibration[1])


def carried_rule(rule: DecisionRule, local: Local, fit: Fit, to_old: np.ndarray) -> DecisionRule:
    """The old thresholds on the new model's scale, so that an output with too few cases keeps its operating point.

    The fit changes every grade's probabilities. So each new threshold is the new probability of an image that lay
    exactly on the old threshold and has the mean local features.
    """
    grades = len(rule.cut_points)
    logits = (logit([rule.thresholds, rule.cut_points + rule.thresholds[grades:]]) - to_old[1]) / to_old[0]
    mean = local.features[~np.isnan(local.logits[:, 0])].mean(axis=0, keepdims=True)
    thresholds, cut_points = expit(fit(logits, mean.repeat(2, axis=0))).tolist()
    return replace(rule, thresholds=tuple(thresholds), cut_points=tuple(cut_points[:grades]))


def check_floor(local: Local, output: int, sensitivity: float, *, inherited: bool) -> None:
    units = local.units.take(labelled := ~np.isnan(local.targets[:, output]))
    label = units.labels(local.targets[labelled, output])
    bound = sensitivity_floor(np.zeros(len(label)), label, units.patients(), None, sensitivity).pooled
    if bound.threshold is None:
        origin = "The old model was trained or adapted with a floor, which adapt keeps by default. " * inherited
        raise InputError(
            f"{origin}A sensitivity of {sensitivity:g} with 95% confidence needs {bound.needed:,} positive "
            f"patients, and there are {bound.patients:,}{bound.why_more}. Label more, ask for a lower --sensitivity, "
            "or pass --specificity for a threshold that promises nothing."
        )
