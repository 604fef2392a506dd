"""A trained model's report on labelled images: its own test split, or another site's."""

import logging

import numpy as np

from fas_monai.audit.folder import check_folder
from fas_monai.audit.run_report import origin_of, report, title_of
from fas_monai.core.errors import InputError, listing
from fas_monai.core.report_files import AUDIT_FILES, REPORT
from fas_monai.core.written import WrittenFiles
from fas_monai.images.admission import SEEN
from fas_monai.runs.decisions.stacks import decided, threshold_cautions
from fas_monai.runs.predictions import seen_caution, write_predictions
from fas_monai.runs.predictor import ImageFiles, Result
from fas_monai.runs.trained import TrainedModel
from fas_monai.tables.pigment import add_pigment
from fas_monai.tables.splits import default_split
from fas_monai.training.settings import EvaluateSettings
from fas_monai.workflows.scoring.labelled import check_images, read_labelled, without_seen

logger = logging.getLogger(__name__)


class Evaluation:
    """Checks the manifest and the folder when it is made. `run` takes the results of its `images`."""

    def __init__(self, settings: EvaluateSettings, trained: TrainedModel) -> None:
        self.settings, self.trained = settings, trained
        self.images: list[ImageFiles] = []
        if not trained.finished:
            return  # `run` refuses.
        self.predictions = (settings.eval_dir or trained.beside("_eval")) / "predictions.csv"
        self.written = WrittenFiles(self.predictions.parent, "evaluation")
        trained.check_free(self.predictions, "eval_dir", settings.manifest)
        self._check_folder()
        self.manifest = manifest = read_labelled(trained, settings)
        self.split = settings.split or default_split(manifest.split)
        self.indices = np.flatnonzero(np.full(len(manifest.rows), self.split == "all") | (manifest.split == self.split))
        if not len(self.indices):
            raise InputError(f"{manifest.table.source} has no rows in the {self.split} split.")
        check_images(manifest, self.indices)
        self.rule, self.cautions = trained.rule(settings.threshold), []
        self.groups = self.rule.groups_in(manifest)[self.indices]
        if by := self.rule.by:
            self.cautions = by.caution(self.groups)
        elif by := trained.record.group_thresholds:
            self.cautions = [f"--threshold holds for everyone, in place of the thresholds by {by.grouping.title}."]
        logger.info("Scoring %d of %d rows (--split %s).", len(self.indices), len(manifest.rows), self.split)
        images = trained.images([[path] for path in manifest.paths], manifest.table)
        self.images = [images[index] for index in self.indices]

    def _check_folder(self) -> None:
        check_folder(self.predictions.parent, AUDIT_FILES, [self.settings.manifest], flag="eval_dir")
        if self.written.foreign([self.predictions.name]):
            raise InputError(
                f"{self.predictions} is there, and fas_monai did not write it as it is: pass another --eval_dir."
            )

    def run(self, results: list[Result]) -> None:
        self.trained.require_finished()
        settings, wants_seen = self.settings, self.settings.split in ("train", "val")
        pigment = np.full(len(self.manifest.rows), np.nan)
        pigment[self.indices] = [self.trained.kind.pigment(result.measurements) for result in results]
        add_pigment(self.manifest, pigment.tolist())
        results, cautions = without_seen(self.trained, self.manifest, self.indices, results, keep=wants_seen)
        rule = self.rule
        results = [decided(result, rule.of_group(name)) for result, name in zip(results, self.groups, strict=True)]
        cautions += threshold_cautions(results, rule)
        if all(result.verdict.reason for result in results):
            reasons = listing(dict.fromkeys(str(result.verdict) for result in results), most=3)
            is_named = self.split in ("train", "val")
            step = f"pass --split {self.split}" if is_named else "give them the split 'train', and pass --split train"
            advice = f" To see how it fits those, {step}." if any(r.verdict == SEEN for r in results) else ""
            raise InputError(f"No image could be scored ({reasons}).{advice}")
        synthetic = self.trained.record.synthetic
        self._check_folder()
        name = self.predictions.name
        with self.written.replacing([name]) as scratch:
            write_predictions(self.manifest, rule, self.indices, results, scratch[name], synthetic)
            if self.predictions.exists():
                self.written.seal([name])  # Without a record, the report is what shows that they are ours.
            (self.predictions.parent / REPORT).unlink(missing_ok=True)  # It must never stand beside other predictions.
        which = "all images" if self.split == "all" else f"{self.split} split"
        which += f" of {settings.manifest.name}" if settings.manifest else ""
        options = {"replicates": settings.replicates, "title": title_of(self.manifest, self.trained.record, which)}
        origin = origin_of(self.manifest, rule, self.manifest.split, self.split)
        notes = [self.trained.outcome.sentence]
        cautions += seen_caution(results) + self.cautions
        if lacking := [name for name in rule.task.refer if name not in self.manifest.task.refer]:
            cautions.append(f"The model also refers for {listing(lacking)}, which these labels leave out.")
        report(self.manifest, self.predictions, rule, notes, cautions, origin=origin, **options)
