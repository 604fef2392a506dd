"""`fas-monai adapt`: from a model and a site's labelled images to a new run."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from fas_monai.audit.comparison import Comparison, compare_predictions
from fas_monai.audit.run_report import audit_of_views, finding_of, groups_to_audit, origin_of
from fas_monai.audit.wording import count
from fas_monai.core.backends import chosen_device
from fas_monai.core.errors import InputError, listing
from fas_monai.core.files import new_folder, replacing, sha256
from fas_monai.core.report_files import REPORT
from fas_monai.core.tensors import save_tensors
from fas_monai.networks.classifier import ENCODER_KEYS
from fas_monai.runs import RunFolder, TrainedModel
from fas_monai.runs.decisions import DecisionRule
from fas_monai.runs.decisions.by_group import GroupChooser
from fas_monai.runs.decisions.choosing import RuleChooser
from fas_monai.runs.decisions.stacks import decided
from fas_monai.runs.group_thresholds import NO_GROUP, Grouping
from fas_monai.runs.outcome import Outcome, label_of
from fas_monai.runs.predictions import write_predictions
from fas_monai.runs.predictor import Result, logits_of
from fas_monai.runs.record import AdaptationRecord, RunRecord
from fas_monai.stats.groups import Groups
from fas_monai.stats.intervals import FEWEST_PATIENTS
from fas_monai.tables.reading import NONE, Table, read_table
from fas_monai.tables.status import EXCLUDING, marked_synthetic
from fas_monai.tables.tasks import decision_column
from fas_monai.tables.writing import write_csv
from fas_monai.workflows.adapt.fitting import (
    Local,
    carried_rule,
    check_enough,
    check_floor,
    check_test_rows,
    fit_outputs,
)
from fas_monai.workflows.adapt.layer import Layer, without_calibration
from fas_monai.workflows.adapt.options import AdaptOptions
from fas_monai.workflows.adapt.report import BEFORE_AND_AFTER, BeforeAndAfter
from fas_monai.workflows.adapt.site import Site
from fas_monai.workflows.adapt.volumes import basis_of, with_logits

# Fields of the old record that describe its folder, rows and files, and so are not copied.
_DROPPED = {
    "format_version",
    "export",
    "data_fingerprint",
    "notes",
    "cautions",
    "val_auc",
    "group_thresholds",
    "leakage",
}


class Adaptation:
    """The constructor reads the images and fits the model. Only `write` writes files."""

    def __init__(self, trained: TrainedModel, options: AdaptOptions) -> None:
        trained.require_finished()
        if trained.record.wraps_network:
            raise InputError(f"A {trained.settings['method']} model has no one last layer, so it cannot be adapted.")
        if trained.task.is_exclusive:
            raise InputError("A model of --task classes cannot be adapted. One of binary, grades or findings can.")
        self.trained, self.options, self.site = trained, options, Site(options, trained)
        self.manifest, self.task = self.site.manifest, self.site.manifest.task
        self.main_output, self.is_fit_row = self.task.main_view.output, ~self.site.is_test
        if not self.is_fit_row.any():
            raise InputError(f"Every row of {options.manifest} is in the test split. --split all learns from them.")
        if self.task.refer != trained.task.refer:
            raise InputError(
                f"The model also refers for {listing(trained.task.refer)}, so the manifest needs a column for each. "
                "Leave the cells of a finding empty where it is not labelled."
            )
        if self.task.levels != trained.task.levels:
            raise InputError(
                f"--label_column must name all the model's findings in order: {','.join(trained.task.levels)}. "
                "Leave the cells of a finding empty where it is not labelled."
            )
        self.unit, self.units = self.manifest.layout.unit, self.manifest.units()
        check_test_rows(self.units.take(~self.is_fit_row), self.task.labels(self.manifest.targets[~self.is_fit_row]))
        self.threshold_by = self._threshold_by()
        predictor = trained.predictor(
            chosen_device(options.device), batch_size=options.batch_size, num_workers=options.num_workers
        )
        with without_calibration(predictor.network):
            raw, self.cautions = self.site.score(predictor)
        self.basis = basis_of(raw) if trained.scores_stacks else None
        self.layer = Layer(predictor.network, raw, self.main_output)
        self.before = [with_logits(result, self.layer.as_before) for result in raw]
        self._fit(raw)

    def _threshold_by(self) -> str | None:
        """The flag's attribute, or else the old model's."""
        if given := self.options.threshold_by:
            if given.casefold() == NONE:
                return None
            layout, table = self.manifest.layout, self.manifest.table
            Grouping.of(given, table, layout.unknown, layout.known).read(table)  # It refuses before any scoring.
            return given
        if (by := self.trained.record.group_thresholds) and not by.grouping.is_in(self.manifest.table):
            raise InputError(
                f"The model has a threshold for each group of {by.grouping.attribute}, so the manifest needs "
                f"{by.grouping.title}. For one threshold, pass --threshold_by {NONE}."
            )
        return by.grouping.attribute if by else None

    def _old_rule(self) -> DecisionRule:
        """Where the site does not record the old model's attribute, every patient's group is unknown."""
        rule = self.trained.rule()
        if not rule.by or rule.by.grouping.is_in(self.manifest.table):
            return rule
        self.cautions.append(
            f"The manifest lacks {rule.by.grouping.title}, so before the adaptation everyone has the lowest threshold."
        )
        return rule.of_group(NO_GROUP)

    def _fit(self, raw: list[Result]) -> None:
        layer, groups = self.layer, self.manifest.groups
        # An image without a result needs a retake, and so counts toward the floor.
        rows = self.is_fit_row & self.units.without(np.array([old.verdict.reason in EXCLUDING for old in self.before]))
        self.local = local = Local(
            layer.logits[rows], layer.features[rows], self.manifest.targets[rows], self.units.take(rows)
        )
        reasons = Counter(str(result.verdict) for result in self.before if result.verdict.reason)
        withheld = listing((f"{amount:,} {reason}" for reason, amount in reasons.most_common()), most=3)
        check_enough(local, self.main_output, f"Images without a result: {withheld}." if reasons else "")
        self.fit = fit = fit_outputs(local, self.task, layer.to_old, self.options.seed)
        self.unseparated = [
            view.name
            for view in self.task.views
            if local.has_enough(view.output) and local.auc(fit.cross_fitted, view.output)[1] <= 0.5
        ]
        logits = fit(layer.logits, layer.features)
        logits[rows] = fit.cross_fitted
        layer.apply(fit)

        def calibrated(scans: np.ndarray) -> np.ndarray:
            """With volumes the fit is a calibration alone."""
            return layer.with_ordered_grades(fit(layer.scaled(scans), np.zeros((len(scans), 0))))

        self.after = [
            with_logits(result, calibrated)
            if result.stack
            else result._replace(logits=None if result.logits is None else new_logits)
            for result, new_logits in zip(raw, layer.with_ordered_grades(logits), strict=True)
        ]
        probabilities = self.task.probabilities(logits_of(self.after, self.task.outputs)[rows])
        self._choose_rule(probabilities, Groups(groups.codes[rows], groups.names), rows)
        self.old_rule = self._old_rule()

    def _choose_rule(self, probabilities: np.ndarray, groups: Groups, rows: np.ndarray) -> None:
        """With neither flag, the target is that of the old model."""
        local, options, stored = self.local, self.options, self.trained.settings
        self.target = {name: stored.get(name) for name in ("specificity", "sensitivity", "sensitivity_floor")}
        self.inherits = not (options.sensitivity or options.specificity)
        if not self.inherits:
            given = {"specificity": options.specificity, "sensitivity_floor": options.sensitivity}
            self.target = dict.fromkeys(self.target) | given
        if floor := self.target["sensitivity_floor"]:
            check_floor(local, self.main_output, floor, inherited=self.inherits)
        targets = self.target["specificity"], self.target["sensitivity"], floor
        chooser = RuleChooser(self.task, local.targets, local.units, groups, *targets, source="the local sample")
        carried = carried_rule(self.trained.rule().pooled, local, self.fit, self.layer.to_old)
        too_rare = [output for output in range(self.task.outputs) if not local.has_enough(output)]
        self.rule, cautions = chooser.choose(probabilities, carried, too_rare)
        self.rule = replace(self.rule, chosen_on=self.basis)
        for output in sorted({view.output for view in self.task.views}):
            self.cautions += cautions[output]
        self.unpromised_groups = len(cautions[self.main_output])
        if self.threshold_by:
            by_group = GroupChooser.of(chooser, self.threshold_by, self.manifest, rows, self.site.is_test)
            self.rule, of_groups = by_group.choose(probabilities, self.rule, too_rare)
            self.cautions += of_groups
        threshold = self.layer.network.threshold
        threshold.copy_(torch.tensor(self.rule.thresholds, dtype=torch.float64).view_as(threshold))

    def _record(self, split_column: str) -> RunRecord:
        trained, options, old = self.trained, self.options, self.trained.record
        layout = asdict(self.manifest.layout) | {"split_column": split_column}
        settings = trained.settings | {name: value for name, value in layout.items() if name in trained.settings}
        settings |= self.target | {"fold": None, "threshold_by": self.threshold_by}
        settings |= options.model_dump(mode="json", include={"manifest", "dataset_dir", "encoding", "replicates"})
        negative, positive = self.local.patients(self.main_output)
        earlier = old.adaptation
        adaptation = AdaptationRecord(
            times=earlier.times + 1 if earlier else 1,
            weights_sha256=sha256(trained.folder.model),
            trained_with=earlier.trained_with if earlier else trained.settings["attribute"],
            history_unknown=bool(trained.seen_contents[1]),
            patients=len(set(self.local.units.patient[self.local.known(self.main_output)])),
            positive_patients=positive,
            negative_patients=negative,
            strength=self.fit.corrections[self.main_output].strength,
            cross_fitted=not self.site.is_test.any(),
            unfitted=[name for i, name in enumerate(self.task.output_names) if not self.local.has_enough(i)],
            unseparated=self.unseparated,
            unpromised_groups=self.unpromised_groups,
            label=label_of(self.manifest),
        )
        statuses = np.array([result.verdict.status for result in self.before])
        record = RunRecord(**old.model_dump(exclude_unset=True, exclude=_DROPPED))
        record.update(
            settings=settings,
            seen_salt=trained.seen_contents[0].salt,
            adaptation=adaptation,
            groups=self.manifest.groups.names,
            # The local label is taken to mean what the old one did, however it is written.
            label=(old.label or label_of(trained.manifest())).model_copy(update={"graded": trained.outcome.is_graded}),
            appearance=self.site.admission.appearance,
            orientation=trained.admission.as_stored,
            calibration=dict(zip(("slope", "intercept"), self.layer.network.calibration.tolist(), strict=True)),
            statuses={
                "val": Counter(statuses[self.is_fit_row].tolist()),
                "test": Counter(statuses[~self.is_fit_row].tolist()),
            },
        )
        self.rule.store_in(record)
        return record

    def _remarks(self, record: RunRecord) -> tuple[list[str], list[str]]:
        """Notes on what was done, and cautions."""
        adaptation, cautions = record.adaptation, [*self.manifest.cautions, *self.cautions]
        assert adaptation
        people = f"{count(adaptation.patients, 'patient')}, {adaptation.positive_patients:,} of them positive"
        if adaptation.strength:
            notes = [f"The last layer was refitted on {people}, and then calibrated."]
        elif self.layer.features.shape[1]:
            notes = [f"Cross-validation on {people}, found no gain from a new last layer, so the old one stays."]
        elif any(result.stack for result in self.before):
            notes = [f"Volumes leave the last layer as it is. Their highest B-scan was calibrated on {people}."]
        else:
            notes = [f"The network ends in no one linear layer, so it was only calibrated, on {people}."]
        floor, sensitivity, specificity = map(self.target.get, ("sensitivity_floor", "sensitivity", "specificity"))
        aim = f"a sensitivity of {sensitivity:g}" if sensitivity else f"a specificity of {specificity or 0.9:g}"
        aim = f"gives {aim} in these {self.unit}s, which is no promise for new ones. --sensitivity asks for one"
        if floor and adaptation.history_unknown:
            aim = (
                f"aims at a sensitivity of {floor:g}. That is not promised, since it holds only if the old model "
                "was trained on none of these patients, which could not be checked"
            )
        elif floor:
            aim = f"meets a sensitivity of {floor:g} in new {self.unit}s with 95% confidence"
        if self.rule.by:
            notes += [self.rule.sentence, f"A group's own threshold {aim}."]
        else:
            notes.append(f"The threshold, {record.threshold:.4f}, {aim}.")
        notes += ["That target is the old model's, since no flag named another."] * self.inherits
        if adaptation.unseparated:
            cautions.append(
                f"The model is not shown to separate the classes of {listing(adaptation.unseparated)} in the patients "
                "that it was adapted on: the 95% interval of its AUC reaches 0.5. Its threshold may be of no use."
            )
        if adaptation.cross_fitted:
            cautions.append(
                "These are the patients that the model was adapted on. Each score is out-of-fold, but they set the "
                "calibration and the threshold. Audit the model on other patients before any use."
            )
        if not floor and min(adaptation.positive_patients, adaptation.negative_patients) < FEWEST_PATIENTS:
            cautions.append(f"With under {FEWEST_PATIENTS} patients in a class, the threshold is rough.")
        if adaptation.unfitted:
            cautions.append(
                f"These have too few cases, and keep their old operating point: {listing(adaptation.unfitted)}."
            )
        local = Outcome.of(record.model_copy(update={"label": adaptation.label})).rule
        if local != (rule := Outcome.of(record).rule):
            cautions.append(f"The local label, {local}, was taken to mean what {rule} meant in training.")
        return notes, cautions

    def _write_model(self, folder: RunFolder) -> None:
        weights = {name: tensor.contiguous() for name, tensor in self.layer.network.state_dict().items()}
        if self.trained.design.frozen:
            inner = {name.removeprefix("members.0."): name for name in weights}  # An ensemble's first member has it.
            encoder = {key: weights.pop(name) for key, name in inner.items() if key.startswith(ENCODER_KEYS)}
            save_tensors(encoder, folder.backbone)
        save_tensors(weights, folder.model)
        scored = self.is_fit_row & [result.logits is not None for result in self.before]
        contents = {content for row in np.flatnonzero(self.is_fit_row) for content in self.before[row].contents}
        self.trained.seen_contents[0].including(contents).write(folder.seen)
        if self.layer.features.shape[1]:
            with replacing(folder.validation_features) as scratch:
                np.save(scratch, self.layer.features[scored])

    def _write_predictions(
        self, results: list[Result], rule: DecisionRule, rows: np.ndarray, path: Path
    ) -> pd.DataFrame:
        indices = np.flatnonzero(rows)
        groups = rule.groups_in(self.manifest)
        rule = replace(rule, chosen_on=self.basis)  # The old model too is compared on every image that it scores.
        chosen = [decided(results[index], rule.of_group(groups[index])) for index in indices]
        write_predictions(self.manifest, rule, indices, chosen, path, self.trained.record.synthetic)
        return read_table(path, [self.task.views[0].score]).frame

    def _compare(self, before: pd.DataFrame, after: pd.DataFrame, rows: np.ndarray, title: str) -> Comparison:
        """The old model against the new one, each at its own threshold. It is about the main finding."""
        manifest = self.manifest
        options = manifest.audit_options() | {"id": manifest.layout.image_column, "replicates": self.options.replicates}
        options["groups"] = groups_to_audit(manifest, self.rule)
        for rule, suffix in ((self.old_rule, ""), (self.rule, "_b")):
            if rule.by or self.task.is_compound:
                options[f"decision{suffix}"] = decision_column(self.task.views[0])
            else:
                options[f"threshold{suffix}"] = rule.threshold
        labelled = ~np.isnan(self.task.labels(manifest.targets[rows]))
        return compare_predictions(before[labelled], after[labelled], title=title, names=BEFORE_AND_AFTER, **options)

    def write(self, folder: RunFolder, name: Path) -> str:
        """Fill the folder that will have this name. Returns a summary."""
        manifest, table = self.manifest, self.manifest.table
        split_column = manifest.layout.split_column if manifest.split is not None else table.find("split") or "split"
        split = np.where(self.is_fit_row, "val", "test")
        rows = table.frame.assign(**{str(split_column): split})
        manifest.table = Table(rows, table.source, list(dict.fromkeys([*table.header, str(split_column)])))
        record = self._record(str(split_column))
        record.settings["output_dir"] = str(name)
        record.notes, record.cautions = notes, cautions = self._remarks(record)
        self._write_model(folder)
        write_csv(marked_synthetic(rows) if record.synthetic else rows, folder.split)
        self._write_predictions(self.after, self.rule, self.is_fit_row, folder.validation)
        reported = self.is_fit_row if self.is_fit_row.all() else ~self.is_fit_row
        which = "cross-fitted on the local patients" if self.is_fit_row.all() else "on the local test split"
        after = self._write_predictions(self.after, self.rule, reported, folder.predictions)
        before = self._write_predictions(self.before, self.old_rule, reported, folder.before)
        comparison = self._compare(before, after, reported, f"Before and after adapting, {which}")
        changes = BeforeAndAfter(comparison.results, record, name)
        account = comparison.account.extended([], [changes.basis] * bool(self.is_fit_row.all()))
        replace(comparison, account=account).save(folder.before.parent)
        audit = audit_of_views(
            manifest,
            folder.predictions,
            self.rule,
            groups=groups_to_audit(manifest, self.rule),
            origin=replace(origin_of(manifest, self.rule, split, "all" if reported.all() else "test"), run=name),
            title=f"Audit of the adapted model for {finding_of(manifest)}, {which}",
            replicates=self.options.replicates,
        )
        audit.with_notes([*manifest.notes, *notes], cautions).save(folder.path, preface=changes.html())
        record.write(folder.record)
        folder.seal(record)
        return changes.summary([*notes, self.basis.sentence] if self.basis else notes)


def adapt_model(model: Path, out: Path, options: AdaptOptions) -> None:
    if out.is_relative_to(model):
        raise InputError(f"The new run must not lie inside {model}. Pass another --out.")
    with new_folder(out) as scratch:
        summary = Adaptation(TrainedModel(model), options).write(RunFolder(scratch), out)
    print(f"{summary}\n\nThe new run is {out}, and its report is {out / REPORT}")
