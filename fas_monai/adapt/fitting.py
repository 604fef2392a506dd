"""From the local patients' logits and features to each output's new layer, calibration and threshold."""

from dataclasses import dataclass

import numpy as np

from fas_monai.adapt.refit import FEWEST_PATIENTS, Correction, patients_by_class, refit
from fas_monai.audit.wording import number
from fas_monai.errors import InputError
from fas_monai.stats.floor import sensitivity_floor
from fas_monai.stats.power import auc_variance, score_interval
from fas_monai.stats.roc import observed
from fas_monai.tables.units import Units
from fas_monai.tasks import Task
from fas_monai.tasks.calibration import fit_platt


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
        """Those with a gradable negative image, and those with a gradable positive one."""
        return patients_by_class(self.targets[self.known(output), output], self.units.patient[self.known(output)])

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
        corrected = np.transpose([own(old, features) for own, old in zip(self.corrections, logits.T, strict=True)])
        return corrected * self.calibration[0] + self.calibration[1]


def check_enough(local: Local, output: int, withheld: str) -> None:
    """`withheld` tells of the images without a result."""
    negative, positive = local.patients(output)
    if not local.has_enough(output):
        raise InputError(
            f"Adapting needs {FEWEST_PATIENTS} patients or more in each class, and these are {positive:,} positive "
            f"and {negative:,} negative. Label more patients: about 50 in all do well. {withheld}".strip()
        )
    auc = observed(local.logits[:, output], local.targets[:, output], np.flatnonzero(local.known(output))).auc()[0]
    if score_interval(auc, auc_variance(positive, negative))[1] < 0.5:
        raise InputError(
            f"The model's AUC on these patients is {number(auc)}, surely worse than chance. The labels may be read "
            "the wrong way round: check --label_column and --positive."
        )


def fit_outputs(local: Local, task: Task, to_old: np.ndarray, seed: int) -> Fit:
    """Grades all take the referral's correction, since the rarer ones have too few cases. A finding has its own.

    `to_old` has the slope and the intercept that turn each of `local.logits` into the old calibrated logit. An output
    with too few cases keeps that calibration, and among grades moves as the referral does.
    """
    scored, leading, outputs = ~np.isnan(local.logits[:, 0]), task.views[0].output, range(task.outputs)
    logits, features, targets = local.logits[scored], local.features[scored], local.targets[scored].astype(float)
    source = [leading if task.is_ordered else output for output in outputs]
    fitted = {
        output: refit(features, logits[:, output], targets[:, output], local.units.patient[scored], seed)
        if local.has_enough(output) and features.shape[1]
        else Correction.none(*features.shape)
        for output in set(source)
    }
    corrections, cross_fitted = [fitted[output] for output in source], local.logits.copy()
    cross_fitted[scored] = np.transpose([own.cross_fitted(old) for own, old in zip(corrections, logits.T, strict=True)])
    lines = {
        output: fit_platt(cross_fitted[local.known(output), output], local.targets[local.known(output), output])
        for output in filter(local.has_enough, outputs)
    }
    moved = np.transpose([lines.get(output, (1.0, 0.0)) for output in source])
    kept = moved * to_old[0] + to_old * [[0], [1]]
    calibration = np.transpose([lines.get(output, kept[:, output]) for output in outputs])
    return Fit(corrections, calibration, cross_fitted * calibration[0] + calibration[1])


def check_floor(local: Local, output: int, sensitivity: float) -> None:
    units = local.units.take(labelled := ~np.isnan(local.targets[:, output]))
    label = units.labels(local.targets[labelled, output])
    bound = sensitivity_floor(np.zeros(len(label)), label, units.patients(), None, sensitivity).pooled
    if bound.threshold is None:
        raise InputError(
            f"A sensitivity of {sensitivity:g} with 95% confidence needs {bound.needed:,} positive patients, "
            f"and there are {bound.patients:,}. Label more, ask for a lower --sensitivity, or pass "
            "--specificity for a threshold that promises nothing."
        )
