"""The decision thresholds, chosen on the validation split and on the unit that decides."""

from dataclasses import dataclass, replace

import numpy as np

from fas_monai.errors import InputError
from fas_monai.stats.floor import Floor, sensitivity_floor
from fas_monai.stats.groups import Groups
from fas_monai.tables.units import Units
from fas_monai.tasks.calibration import between_scores, choose_threshold


@dataclass(frozen=True)
class Thresholds:
    """`units` and `groups` are those of the rows that `source` names. One of the three targets is set."""

    units: Units
    groups: Groups
    specificity: float | None
    sensitivity: float | None
    floor: float | None
    source: str = "the val split"

    def _by_unit(self, scores: np.ndarray, labels: np.ndarray) -> tuple[Units, np.ndarray, np.ndarray]:
        units = self.units.take(known := ~np.isnan(labels))
        return units, units.scores(scores[known]), units.labels(labels[known])

    def _floor(self, scores: np.ndarray, labels: np.ndarray) -> Floor:
        assert self.floor
        groups = self.groups.codes[~np.isnan(labels)]
        units, scores, labels = self._by_unit(scores, labels)
        return sensitivity_floor(
            scores, labels, units.patients(), replace(self.groups, codes=units.groups(groups)), self.floor
        )

    def check(self, scored: np.ndarray, labels: np.ndarray) -> None:
        """Refuse before training a split on which no threshold could be chosen. `scored` marks its gradable rows."""
        scores = np.where(scored, 0.5, np.nan)
        _, of_units, classes = self._by_unit(scores, labels)
        if len(set(classes[~np.isnan(of_units)])) < 2:
            raise InputError(f"By {self.units.unit}, {self.source} lacks a gradable positive or negative case.")
        if self.floor and (bound := self._floor(scores, labels).pooled).threshold is None:
            raise InputError(
                f"--sensitivity_floor {self.floor} needs {bound.needed} positive patients in {self.source}, "
                f"which has {bound.patients}. Enlarge it, or pass --sensitivity."
            )

    def choose(self, name: str, scores: np.ndarray, labels: np.ndarray) -> tuple[float, list[str]]:
        """One output's threshold and any cautions. A score is NaN if it is ungradable, and a label if it is missing."""
        _, of_units, classes = self._by_unit(scores, labels)
        of_units, classes = of_units[~np.isnan(of_units)], classes[~np.isnan(of_units)]
        if len(set(classes)) < 2:
            return 0.5, [
                f"A class of {name} is missing from {self.source}, so its probability is not calibrated "
                "and its threshold is 0.5."
            ]
        if not self.floor:
            return choose_threshold(of_units, classes, self.specificity, self.sensitivity), []
        floor = self._floor(scores, labels)
        too_few = floor.too_few if floor.threshold is not None else {"everyone": floor.pooled}
        cautions = [
            f"The floor on the sensitivity for {name} is not promised for {group}: that needs {bound.needed} positive "
            f"patients in {self.source}, which has {bound.patients}."
            for group, bound in too_few.items()
        ]
        return between_scores(
            of_units, of_units[classes == 1].min() if floor.threshold is None else floor.threshold
        ), cautions
