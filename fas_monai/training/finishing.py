"""From the best epoch to a finished run: the calibration, the threshold, the test split and its report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fas_monai.audit.run_report import origin_of, report, title_of
from fas_monai.core import processes
from fas_monai.core.files import replacing, write_text
from fas_monai.core.tensors import save_tensors
from fas_monai.images.admission import OTHER_KIND, SEEN
from fas_monai.networks import Calibrated
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.by_group import GroupChooser
from fas_monai.runs.decisions.choosing import RuleChooser
from fas_monai.runs.folder import RunFolder
from fas_monai.runs.outcome import Outcome
from fas_monai.runs.predictions import seen_caution, write_predictions
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.runs.record import RunRecord
from fas_monai.stats.roc import observed
from fas_monai.tables.splits import SHARES
from fas_monai.training.contact_sheet import write_contact_sheet
from fas_monai.training.datasets.cache import PreparedImages
from fas_monai.training.datasets.cohort import Cohort
from fas_monai.training.datasets.features import FrozenFeatures
from fas_monai.training.own_parts import set_views
from fas_monai.training.scoring import NO_DETECTOR, CohortScorer
from fas_monai.training.settings import TrainSettings

logger = logging.getLogger(__name__)


class TrainedNetwork(NamedTuple):
    """A network with the weights of its best epoch, the time that its epochs took, and its method's remarks."""

    network: Calibrated
    best_epoch: int | None
    seconds: float
    notes: list[str]
    cautions: list[str]


def _save_features(results: Sequence[Result], path: Path) -> None:
    if features := [result.features for result in results if result.features is not None]:
        with replacing(path) as scratch:
            np.save(scratch, features)


def chooser_of(cohort: Cohort, settings: TrainSettings) -> tuple[RuleChooser, np.ndarray]:
    """What chooses the decision rule, and the manifest's rows that it is chosen on."""
    manifest, rows = cohort.manifest, np.array(cohort.rows("val"), int)
    units = manifest.units()
    rows = rows[units.take(rows).without(np.array([cohort.verdicts[row] == SEEN for row in rows], bool))]
    groups = replace(manifest.groups, codes=manifest.groups.codes[rows])
    aims = settings.specificity, settings.sensitivity, settings.sensitivity_floor
    return RuleChooser(manifest.task, manifest.targets[rows], units.take(rows), groups, *aims), rows


def group_chooser_of(cohort: Cohort, settings: TrainSettings) -> GroupChooser | None:
    if not settings.threshold_by:
        return None
    chooser, rows = chooser_of(cohort, settings)
    return GroupChooser.of(chooser, settings.threshold_by, cohort.manifest, rows, cohort.split == "test")


@dataclass(frozen=True)
class Finishing:
    settings: TrainSettings
    folder: RunFolder
    record: RunRecord
    cohort: Cohort
    images: PreparedImages | FrozenFeatures
    device: torch.device | str

    def _choose_rule(self, probabilities: np.ndarray) -> DecisionRule:
        """From the probabilities of the admitted validation images."""
        chooser, rows = chooser_of(self.cohort, self.settings)
        scores = np.full(self.cohort.manifest.targets.shape, np.nan)
        scores[self.cohort.admitted_rows("val")] = probabilities
        rule, cautions = chooser.choose(scores[rows])
        self.record.cautions += [caution for of_output in cautions.values() for caution in of_output]
        if by_group := group_chooser_of(self.cohort, self.settings):
            rule, of_groups = by_group.choose(scores[rows], rule)
            self.record.cautions += of_groups
        return rule

    def _calibrate(self, network: Calibrated, results: Sequence[Result]) -> list[Result]:
        """Store the calibration and the thresholds in the network. Returns the calibrated validation results."""
        task, targets = self.cohort.manifest.task, self.cohort.manifest.targets[self.cohort.admitted_rows("val")]
        raw = logits_of(results, task.outputs)
        network.calibration.copy_(torch.tensor(task.calibration(raw, targets)).view_as(network.calibration))
        logits = network.calibrated(torch.from_numpy(raw).float().to(self.device)).cpu().double().numpy()
        probabilities = task.probabilities(logits)
        rule = self._choose_rule(probabilities)
        network.threshold.copy_(torch.tensor(rule.thresholds, dtype=torch.float64).view_as(network.threshold))
        self.record.calibration = dict(zip(("slope", "intercept"), network.calibration.tolist(), strict=True))
        rule.store_in(self.record)
        columns = ((probabilities[:, output], targets[:, output]) for output in task.selecting)
        self.record.val_auc = float(np.mean([observed(x, y, np.flatnonzero(y >= 0)).auc()[0] for x, y in columns]))
        return [result._replace(logits=row) for result, row in zip(results, logits, strict=True)]

    def _write_results(self, split: str, results: Sequence[Result], path: Path) -> list[Result]:
        cohort, scored = self.cohort, dict(zip(self.cohort.admitted_rows(split), results, strict=True))
        results = [scored.get(row, Result(cohort.verdicts[row])) for row in cohort.rows(split)]
        rule = DecisionRule.of(self.record)
        write_predictions(cohort.manifest, rule, cohort.rows(split), results, path, self.record.synthetic)
        return results

    def _costs(self, network: Calibrated, training_seconds: float, seconds_per_image: float) -> dict[str, float]:
        frozen = self.images if isinstance(self.images, FrozenFeatures) else None
        return {
            "parameters": sum(weight.numel() for weight in network.parameters()) + (frozen.parameters if frozen else 0),
            "trained_parameters": sum(weight.numel() for weight in network.parameters() if weight.requires_grad),
            "training_seconds": training_seconds,
            "seconds_per_image": seconds_per_image + (frozen.seconds_per_image if frozen else 0),
        }

    def _tests_both_classes(self) -> bool:
        manifest = self.cohort.manifest
        return {0, 1} <= set(manifest.targets[self.cohort.admitted_rows("test"), manifest.task.views[0].output])

    def _report(self, results: Sequence[Result]) -> None:
        settings, cohort, record = self.settings, self.cohort, self.record
        outcome, rule = Outcome.of(record), DecisionRule.of(record)
        split = np.full(len(cohort.split), "", object)
        for name in SHARES:
            split[cohort.rows(name)] = name
        origin = replace(origin_of(cohort.manifest, rule, split, "test"), run=self.folder.path, leakage=record.leakage)
        notes = [outcome.sentence, *cohort.notes(), *record.notes]
        cautions, title = record.cautions + seen_caution(results), title_of(cohort.manifest, record, "test split")
        options = {"replicates": settings.replicates, "title": title}
        if rule.by:
            cautions += rule.by.caution(rule.groups_in(cohort.manifest)[cohort.rows("test")])
        report(cohort.manifest, self.folder.predictions, rule, notes, cautions, origin=origin, **options)

    def run(self, trained: TrainedNetwork) -> None:
        folder, settings, cohort, record = self.folder, self.settings, self.cohort, self.record
        set_views(network := trained.network, True)
        record.update(notes=trained.notes, cautions=trained.cautions)
        scorer = CohortScorer(network.eval(), settings, cohort, self.images, self.device)
        validated = self._calibrate(network, scorer.validate())
        if settings.spatial_dims == 2 and not network.outliers:
            record.cautions.append(NO_DETECTOR)
        tested = scorer.test()
        if not (can_report := self._tests_both_classes()):
            record.cautions.append(
                "There is no report, since the model refused all the test images of a class as unlike its training "
                f"images. {folder.predictions.name} has each image's status."
            )
        if not processes.leads():
            return
        save_tensors({name: tensor.cpu() for name, tensor in network.state_dict().items()}, folder.model)
        if isinstance(self.images, FrozenFeatures):
            self.images.keep_weights(folder.backbone)
        self._write_results("val", validated, folder.validation)
        results = self._write_results("test", tested, folder.predictions)
        write_text(folder.seen, "\n".join(sorted(cohort.contents("train", "val"))))
        if record.has_contact_sheet and OTHER_KIND in cohort.verdicts:
            write_contact_sheet(cohort, record, folder.contact_sheet)
        _save_features(validated, folder.validation_features)
        _save_features(tested, folder.features)
        record.costs = self._costs(network, trained.seconds, scorer.seconds_per_image)
        record.update(best_epoch=trained.best_epoch, orientation=cohort.as_stored, statuses=cohort.statuses())
        decides = rule.sentence if (rule := DecisionRule.of(record)).by else f"Threshold {rule.threshold:.4f}."
        of_members = (f"{member.best_epoch} of member {number}" for number, member in enumerate(record.members, 1))
        epochs = ", epoch ".join(of_members) or trained.best_epoch
        logger.info("Kept epoch %s, with validation AUC %.4f. %s", epochs, record.val_auc, decides)
        for caution in record.cautions:
            logger.warning(caution)
        if settings.report and can_report:
            self._report(results)
        folder.finish(record)
