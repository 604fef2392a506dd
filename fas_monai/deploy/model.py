"""An exported bundle, ready to score."""

from pathlib import Path

import numpy as np
from pydicom import Dataset

from fas_monai.core.backends import chosen_device
from fas_monai.core.errors import InputError
from fas_monai.core.files import sha256
from fas_monai.deploy.patient_groups import PatientGroups
from fas_monai.deploy.schema import DeployedModel
from fas_monai.runs import TrainedModel
from fas_monai.runs.group_thresholds import NO_GROUP
from fas_monai.tables.tasks import Task


class ExportedModel:
    """Loads the bundle's weights once. It reads `run.json` and `model.pt`, and runs no config.

    Args:
        bundle: the folder that `fas-monai export` wrote.
        threshold: in place of the stored one.
        device: by default CUDA where there is one.
        fields: how many gradable images clear an eye, in place of the stored number.
        group: for a model of `--threshold_by`, what no DICOM header says of its patients' group, as in `site=NAME`.
    """

    def __init__(
        self,
        bundle: str | Path,
        threshold: float | None = None,
        device: str | None = None,
        fields: int | None = None,
        group: str | None = None,
    ) -> None:
        trained = TrainedModel(bundle)
        if (stored := trained.record.export) is None:
            raise InputError(f"{bundle} is not an exported bundle. Make one with: fas-monai export RUN_DIR --out DIR")
        if not trained.folder.model.is_file() or sha256(trained.folder.model) != stored.weights_sha256:
            raise InputError(f"{trained.folder.model} is missing, or is not the file that was exported.")
        self.rule = trained.rule(threshold, fields)
        if fields and not self.rule.has_referral:
            raise InputError(f"--fields is for a model with a referral, and this one predicts {self.task.name}.")
        if group and not self.rule.by:
            raise InputError("--group is for a model of --threshold_by, and never goes with --threshold.")
        self._groups = self.rule.by and PatientGroups(self.rule.by, group)
        self.predictor = trained.predictor(chosen_device(device and str(device)))
        self.name, self.version = stored.name, f"{stored.version}+{stored.weights_sha256[:12]}"
        self.outcome, self.kind = trained.outcome, trained.kind
        self.admission, self.synthetic = trained.admission, bool(trained.record.synthetic)
        self.reference, self.scores_stacks = trained.record.reference, trained.scores_stacks

    @property
    def takes_volumes(self) -> bool:
        return self.scores_stacks or self.kind.spatial_dims == 3

    @property
    def task(self) -> Task:
        return self.rule.task

    def group_of(self, header: Dataset | None) -> str:
        """The group whose thresholds an image with this header gets."""
        return self._groups(header or Dataset()) if self._groups else NO_GROUP

    def _by_group(self, model: DeployedModel) -> DeployedModel:
        if not (self._groups and self.rule.by):
            return model
        rules, title = {name: self.rule.of_group(name) for name in self._groups.possible}, self.rule.by.grouping.title
        sentences = {}
        for name, rule in rules.items():
            group = f"{name}, which takes the pooled threshold" if name in self.rule.by.too_few else name
            which = f"The decision uses {title}, and the group is {group or 'unknown, which gets the lowest threshold'}"
            sentences[name] = f"{which}. {rule.sentence}" if self.task.is_compound else f"{which}: {rule.in_short}."
        return model._replace(
            threshold_by=title,
            group_thresholds={name: float(rule.threshold) for name, rule in rules.items()},
            group_sentences=sentences,
        )

    @property
    def description(self) -> DeployedModel:
        """What the ledger stores about the model."""
        rule, outcome = self.rule, self.outcome
        states_rule = self.task.is_compound and not rule.by
        basis = f" {rule.chosen_on.sentence}" if rule.chosen_on else ""
        model = DeployedModel(
            name=self.name,
            version=self.version,
            threshold=float(rule.threshold),
            synthetic=self.synthetic,
            reference=self.reference,
            has_referral=rule.has_referral,
            score=self.task.main_view.name,
            fields=rule.fields,
            spatial_dims=self.kind.spatial_dims,
            image_kind=self.kind.name,
            finding=None if outcome.several else outcome.finding,
            rules_out_finding=outcome.rules_out_finding and not outcome.several,
            joins_findings=bool(self.task.refer),
            title=outcome.title,
            label_rule=outcome.rule,
            sentence=(f"{outcome.sentence} {rule.sentence}" if states_rule else outcome.sentence) + basis,
            threshold_chosen_on=rule.chosen_on.text if rule.chosen_on else "",
        )
        return self._by_group(model)

    def probability(self, logits: np.ndarray) -> float:
        """One image's probability of a referral, or else of the first class or finding."""
        return float(self.task.columns(logits[None])[self.task.views[0].score][0])
