"""A trained model's report on labelled images: its own test split, or another site's."""

import logging
from dataclasses import replace

import numpy as np

from fas_monai.admission import SEEN, Verdict
from fas_monai.audit.folder import REPORT, check_folder, own_files
from fas_monai.audit.single import AUDIT_FILES
from fas_monai.data.manifest import Layout, Manifest
from fas_monai.data.split import default_split
from fas_monai.errors import InputError, listing
from fas_monai.files import sha256, write_text
from fas_monai.runs.predictions import report, seen_caution, write_predictions
from fas_monai.runs.predictor import Image, Result
from fas_monai.runs.trained import TrainedModel
from fas_monai.settings import EvaluateSettings
from fas_monai.tables.reading import column_key, read_table
from fas_monai.tasks import Task

logger = logging.getLogger(__name__)

_COLUMNS = ("image_column", "label_column", "patient_column", "split_column", "eye_column")
_DIGEST = ".predictions.sha256"
_SEEN_PATIENT = Verdict("refused", "the model was trained or tuned on this patient")


class Evaluation:
    """Checks the manifest and the folder when it is made. `run` takes the results of its `images`."""

    def __init__(self, settings: EvaluateSettings, trained: TrainedModel) -> None:
        self.settings, self.trained = settings, trained
        self.images: list[Image] = []
        if not trained.finished:
            return  # `run` refuses.
        self.predictions = (settings.eval_dir or trained.beside("_eval")) / "predictions.csv"
        trained.check_free(self.predictions, "eval_dir", settings.manifest)
        self._check_folder()
        self.manifest = manifest = self._read_manifest()
        self.split = settings.split or default_split(manifest.split)
        self.places = np.flatnonzero(np.full(len(manifest.rows), self.split == "all") | (manifest.split == self.split))
        if not len(self.places):
            raise InputError(f"{manifest.table.source} has no rows in the {self.split} split.")
        for place in (place for place in self.places.tolist() if not manifest.has_image(place)):
            manifest.add_image_problem(place, "there is no such file")
        manifest.problems.raise_any()
        logger.info("Scoring %d of %d rows (--split %s).", len(self.places), len(manifest.rows), self.split)
        images = trained.images([[path] for path in manifest.paths], manifest.table)
        self.images = [images[place] for place in self.places]

    def _check_folder(self) -> None:
        """Our predictions are known by the digest beside them, or without one by our report and their last column."""
        folder = self.predictions.parent
        check_folder(folder, AUDIT_FILES, [self.settings.manifest], flag="eval_dir")
        is_ours = not self.predictions.exists()
        if not is_ours and (folder / _DIGEST).exists():
            is_ours = (folder / _DIGEST).read_text(encoding="ascii") == sha256(self.predictions)
        elif not is_ours and folder / REPORT in own_files(folder, AUDIT_FILES):
            is_ours = read_table(self.predictions, ["probability"]).header[-1] == "probability"
        if not is_ours:
            raise InputError(
                f"{self.predictions} is there, and fas_monai did not write it as it is: pass another --eval_dir."
            )

    def _read_manifest(self) -> Manifest:
        """A flag that is not given keeps the run's value. A column keeps the run's name, if the table has it."""
        settings, stored = self.settings, self.trained.settings
        flags, path = settings.model_dump(), settings.manifest or self.trained.folder.split
        root = settings.dataset_dir or (settings.manifest.parent if settings.manifest else self.trained.image_root())
        names = [name for key in _COLUMNS for name in (flags[key], stored[key], key.removesuffix("_column")) if name]
        parts = [part for name in names for part in (name, *name.split(","))]
        table = read_table(path, parts, encoding=settings.encoding if settings.manifest else None)
        own = [
            key for key in _COLUMNS if stored[key] and (not settings.manifest or table.find(stored[key].split(",")[0]))
        ]
        own += ["attribute", "unknown", "known", "task", "unit", *["levels"] * (not settings.task)]
        label = stored["label_column"] or "label"
        if (
            ("label_column" in own or table.find(label))
            and flags["label_column"] in (None, label)
            and not flags["positive"]
        ):
            own += ["positive", "negative", "ungradable"]
        layout = replace(
            Layout.of(flags), **{key: stored[key] for key in own if stored.get(key) and not flags.get(key)}
        )
        task = self.trained.task
        if settings.task and not task.has_referral:
            raise InputError(f"--task binary is for a model of grades, and this one predicts {task.name}.")
        if task.is_ordered and not settings.task and not layout.positive:
            layout = replace(layout, positive=stored["positive"])
        manifest = Manifest(table, layout, root, stored=not settings.manifest)
        self._check_views(manifest.task)
        return manifest

    def _check_views(self, labelled: Task) -> None:
        """The labels must ask what the model answers."""
        task = self.trained.task
        if task.is_ordered and labelled.is_ordered and labelled.views[0].output != task.views[0].output:
            raise InputError(f"This model refers {task.views[0].name}. For another rule, pass --task binary as well.")
        known = {column_key(view.score) for view in task.views}
        if strangers := [view.name for view in labelled.views if column_key(view.score) not in known]:
            raise InputError(
                f"The model does not predict {listing(strangers)}. Its findings are {listing(task.levels)}."
            )

    def _seen_patients(self, has_copies: bool) -> tuple[np.ndarray, bool]:
        """Which rows have the id of a patient whom the model knows, and whether the two tables share their ids.

        Another site may number its patients alike. Only images in common, or a folder in common, tell one source.
        """
        none = np.zeros(len(self.places), bool), False
        if self.manifest.patients is None or "export" in self.trained.record or not self.trained.folder.split.exists():
            return none
        own = self.trained.manifest()
        if own.patients is None:
            return none
        known = own.patients[own.split != "test"].str.casefold()
        seen = self.manifest.patients.iloc[self.places].str.casefold().isin(known).to_numpy()
        folders = {self.manifest.paths[place].parent for place in self.places} & {path.parent for path in own.paths}
        return seen, has_copies or bool(folders)

    def _without_seen(self, results: list[Result]) -> tuple[list[Result], list[str]]:
        """The results without those of images and patients that the model knows, unless asked for, and any cautions."""
        known, caution = self.trained.seen_contents
        copies, cautions = np.array([result.content in known for result in results]), [caution] * bool(caution)
        if copies.any() and self.settings.split in ("train", "val"):
            return results, [f"The model was trained or tuned on {copies.sum():,} of these images, which flatters it."]
        patients, is_one_source = self._seen_patients(bool(copies.any()))
        if count := np.count_nonzero(patients & ~copies):
            cautions.append(
                f"Other images of patients whom the model was trained or tuned on, which are left out: {count:,}."
                if is_one_source
                else f"Rows with the id of a training patient: {count:,}. If they are the same people, the metrics are "
                "too high."
            )
        left_out = [
            SEEN if copy else _SEEN_PATIENT if own and is_one_source else None
            for copy, own in zip(copies, patients, strict=True)
        ]
        return [Result(why) if why else result for result, why in zip(results, left_out, strict=True)], cautions

    def run(self, results: list[Result]) -> None:
        self.trained.require_finished()
        settings, (results, cautions) = self.settings, self._without_seen(results)
        task, thresholds = self.trained.task, self.trained.thresholds(settings.threshold)
        if all(result.verdict.reason for result in results):
            reasons = listing(dict.fromkeys(str(result.verdict) for result in results), most=3)
            advice = " To see how it fits those, pass --split train." if any(r.verdict == SEEN for r in results) else ""
            raise InputError(f"No image could be scored ({reasons}).{advice}")
        stored, synthetic = self.trained.settings, self.trained.record["synthetic"]
        (self.predictions.parent / REPORT).unlink(missing_ok=True)  # It must never stand beside other predictions.
        write_predictions(self.manifest, task, self.places, results, self.predictions, synthetic)
        write_text(self.predictions.with_name(_DIGEST), sha256(self.predictions))
        data = "trained on SYNTHETIC phantoms" if synthetic else self.trained.outcome.title
        title = f"{stored['bundle']} ({stored['method']}), {data}: "
        title += "all rows" if self.split == "all" else f"{self.split} split"
        title += f" of {settings.manifest.name}" if settings.manifest else ""
        of_views, notes = {view.score: thresholds[view.output] for view in task.views}, [self.trained.outcome.sentence]
        cautions += seen_caution(results)
        report(self.manifest, self.predictions, of_views, notes, cautions, replicates=settings.replicates, title=title)
