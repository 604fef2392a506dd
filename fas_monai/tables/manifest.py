"""The manifest: a table with a row for each image."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from fas_monai.core.errors import InputError, Problems, listing
from fas_monai.core.text import split_option
from fas_monai.tables.attributes import Attribute, columns_of, group_key, read_crossed
from fas_monai.tables.eye_columns import columns_for_eyes, image_rows
from fas_monai.tables.eyes import NO_EYES
from fas_monai.tables.labels import UNGRADABLE, Classes, is_unlabelled, name_of_finding
from fas_monai.tables.paths import image_paths, matching_files, one_of
from fas_monai.tables.patient_patterns import pattern_column, with_patients
from fas_monai.tables.patients import (
    checked_patients,
    describe_patients,
    holds_eyes,
    patient_columns,
    read_patients,
    sign_of_patients,
)
from fas_monai.tables.reading import NONE, Table, read_table
from fas_monai.tables.released import WITHOUT_EYE
from fas_monai.tables.splits import find_split, read_split
from fas_monai.tables.tasks import REFERRING_TASKS, TASKS, BinaryTarget, Findings, Task
from fas_monai.tables.tasks.referral import REFERRAL_LABEL
from fas_monai.tables.units import Unit, Units, read_units

__all__ = ["Layout", "Manifest", "image_paths"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """How a manifest is to be read. The patient and split columns are found unless they are named, or are `none`.

    With a `patient_pattern`, the patient column is the one that it searches, which by default is that of the images.
    """

    image_column: str = "image"
    label_column: str = "label"
    patient_column: str | None = None
    patient_pattern: str | None = None
    split_column: str | None = None
    attribute: Sequence[str] = ()
    positive: Sequence[str] = ()
    unknown: Sequence[str] = ()
    negative: Sequence[str] = ()
    ungradable: Sequence[str] = ()
    known: Sequence[str] = ()
    task: str = "binary"
    levels: Sequence[str] = ()
    unit: Unit = "image"
    eye_column: str | None = None
    folds: int | None = None
    refer: Sequence[str] = ()
    fields: int | None = None
    finding: Mapping[str, Any] | None = None
    has_eyes: bool = True

    @classmethod
    def of(cls, settings: Mapping[str, Any], has_eyes: bool = True) -> "Layout":
        """`has_eyes` is that of the kind of image."""
        given = {field.name: settings[field.name] for field in fields(cls) if settings.get(field.name)}
        return cls(**given, has_eyes=has_eyes)

    @property
    def eyes(self) -> str | None:
        """Where each row's eye is read, as `read_sides` takes it."""
        return self.eye_column if self.has_eyes else NO_EYES

    @property
    def classes(self) -> Classes:
        return Classes(self.positive, self.negative, self.ungradable)

    def make_task(self) -> Task:
        finding = dict(self.finding or {})
        code = finding["code"] if finding.get("scheme") == "SCT" else None
        kind = (REFERRING_TASKS if self.refer else TASKS)[self.task]
        return kind(self.label_column, self.classes, tuple(self.levels), tuple(self.refer), code)

    @property
    def _used(self) -> list[str]:
        labels = [self.label_column, *split_option(self.label_column), *self.refer]
        return [self.image_column, *split_option(self.image_column), *labels, *columns_of(self.attribute)]

    def read(self, path: Path, encoding: str | None = None) -> Table:
        optional = [self.patient_column or "patient", self.split_column or "split"]
        return read_table(path, [*self._used, *optional], encoding=encoding)

    @property
    def patient_ids(self) -> str:
        """Of a fitted layout: the column of patient ids, or `none`."""
        return pattern_column(self.patient_column) if self.patient_pattern else self.patient_column or NONE

    def with_patients(self, table: Table) -> Table:
        """Of a fitted layout: the table with its column `patient_ids`."""
        return (
            with_patients(table, self.patient_column or NONE, self.patient_pattern) if self.patient_pattern else table
        )

    def as_released(self, table: Table) -> "Layout":
        """With the patients that runs up to format 4 took from this table, which a new run might refuse."""
        if self.patient_pattern:
            return self
        if not self.patient_column:
            return replace(self, patient_column=next(iter(patient_columns(table, self._used)), NONE))
        named = None if self.patient_column.casefold() == NONE else table.find(self.patient_column)
        names_images = named and (named == table.find(self.image_column) or holds_eyes(table.column(named)))
        return replace(self, patient_pattern=WITHOUT_EYE) if names_images else self

    def fitted(self, table: Table, *, stored: bool = False, trains: bool = False) -> tuple[Table, "Layout", list[str]]:
        """The table with a row for each image, the layout with that table's own column names, and any cautions.

        A `stored` table is one that a run wrote. It is read as the run was trained, with a caution where a new
        manifest would be refused. A table that `trains` a model must say who its patients are.
        """
        if not self.has_eyes and (self.unit == "eye" or self.eye_column or columns_for_eyes(table, self.image_column)):
            raise InputError(
                "These images show no eye: leave out --unit eye and --eye_column, and name one --image_column."
            )
        table, layout = (self.as_released(table) if stored else self)._by_image(table, trains)
        if layout.folds and not stored:
            table, layout = _without_split(table, layout.split_column), replace(layout, split_column=NONE)
        images, cautions = str(table.column(layout.image_column).name), []
        if layout.patient_pattern:
            patient: str | None = layout.patient_column or images
        else:
            patient = checked_patients(
                table,
                layout.patient_column,
                "patient_column",
                layout._used,
                images,
                trains=trains,
                has_eyes=self.has_eyes,
            )
        if stored and not (patient or self.patient_column) and (sign := sign_of_patients(table, layout._used, images)):
            # A model card shows the cautions, and a file name may hold a patient's id.
            evidence = "some file names look like two eyes of one patient" if sign[1] else sign[0]
            cautions.append(f"The run took each image for a patient, but {evidence}, which flatters the model.")
        named = layout.split_column
        if stored and (named is None or named.casefold() == NONE):
            split = table.find("split") or find_split(table, None)
        else:
            split = find_split(table, named) if named or not table.find("split") else table.find("split")
        layout = replace(layout, image_column=images, patient_column=patient or NONE, split_column=split or NONE)
        table = layout.with_patients(table)
        task = layout.make_task().fitted(table)
        layout = replace(layout, levels=task.levels)
        has_one_label = TASKS[layout.task].has_referral
        if stored and has_one_label and (remaining := layout.classes.remaining(table.column(layout.label_column))):
            if not layout.classes.surely_negative(remaining):
                cautions.append(f"The run counted all these labels as negative: {listing(remaining)}.")
            layout = replace(layout, negative=remaining)
        return table, layout, cautions

    def _by_image(self, table: Table, trains: bool) -> tuple[Table, "Layout"]:
        if not (eyes := columns_for_eyes(table, self.image_column)):
            return table, self
        patient = self.patient_column
        if not self.patient_pattern:
            is_wide = any(map(table.find, eyes))
            if is_wide and not checked_patients(table, patient, "patient_column", self._used, None, trains=trains):
                rows = table.frame.drop(columns=table.find("patient") or [])
                table = Table(rows.assign(patient=[f"row {row}" for row in rows.index]), table.source, table.header)
            if patient and patient.casefold() == NONE and table.find("patient"):
                patient = "patient"  # Even with `none`, the eyes of one row are one patient's.
        # The columns of findings are the same for both eyes.
        labels = "" if self.task == Findings.name else self.label_column
        label = "label" if labels and columns_for_eyes(table, labels) else self.label_column
        table, images = image_rows(table, self.image_column, labels)
        return table, replace(self, image_column=images, label_column=label, patient_column=patient)

    def finding_of(self, view: BinaryTarget) -> str:
        """What a report calls the view's positive cases. `--finding` names those of the main label."""
        task = self.make_task()
        if view.label == REFERRAL_LABEL:
            parts = {part.output: part for part in task.views[1:]}
            names = [self.finding_of(parts[output]) for output in task.findings_referred]
            return (", or " if " or " in names[0] else " or ").join(names)
        is_main = view.label == self.label_column and TASKS[self.task].has_referral
        disease = dict(self.finding)["name"] if self.finding and is_main else None
        if view.name == view.label:
            return name_of_finding(view.label, view.classes.positive, disease)
        if disease and (known_as := view.name.partition("(")[2].removesuffix(")")):  # Such as "referable".
            return f"{known_as} {disease}"
        return f"{disease} of {view.name}" if disease else view.name

    def audit_options(self, view: BinaryTarget | None = None) -> dict[str, Any]:
        """Of a fitted layout: the keywords with which an audit reads all its rows. By default for the first view."""
        view = view or self.make_task().views[0]
        classes = {name: list(getattr(view.classes, name)) for name in ("positive", "negative", "ungradable")}
        groups = {"groups": list(self.attribute), "unknown": list(self.unknown), "known": list(self.known)}
        columns = {"score": view.score, "label": view.label, "patient": self.patient_column, "eye": self.eyes}
        columns |= {"patient_pattern": self.patient_pattern, "finding": self.finding_of(view)}
        return classes | groups | columns | {"unit": self.unit, "fields": self.fields, "split": "all"}


def _without_split(table: Table, named: str | None) -> Table:
    """Cross-validation tests every row. A column that says otherwise would mislead whoever reads the predictions."""
    rows = table.frame
    while name := find_split(table, named) or table.find("split"):
        rows, named = rows.drop(columns=name), None
        table = Table(rows, table.source, list(rows.columns))
    return table


class Manifest:
    """A table read as labelled images. The faults of its rows are in `problems`, for the caller to add to and raise.

    `table` and `layout` are the fitted ones, without the rows whose label is ungradable or missing, which
    `unlabelled` counts. `notes` and `cautions` are sentences for the report. So is `reading`, which an audit would say
    by itself. `targets` has a column for each of the task's outputs, and `labels` is that of its first view.
    """

    def __init__(self, table: Table, layout: Layout, root: Path, *, stored: bool = False, trains: bool = False) -> None:
        table, layout, self.cautions = layout.fitted(table, stored=stored, trains=trains)
        self.problems = problems = Problems(table.source)
        self.notes: list[str] = []
        self.task = task = layout.make_task()
        targets = task.read(table, problems)
        read_as, is_labelled = task.describe(table, targets), ~np.isnan(targets).all(axis=1)
        self.unlabelled = left_out = int(np.count_nonzero(~is_labelled))
        if left_out:
            why = "ungradable or missing"
            if task.outputs == 1 and not is_unlabelled(table.column(task.main_view.label)[~is_labelled], ()).any():
                why = "ungradable"
            if left_out == len(targets):
                raise InputError(f"Every label in {table.source} is {why}.")
            self.notes.append(f"Rows of the manifest that were left out, as their label is {why}: {left_out:,}.")
            table, targets = table.select(is_labelled), targets[is_labelled]
        self.table, self.layout, self.root = table, layout, root
        self.targets, self.strata = targets, task.strata(targets)
        self.labels = np.nan_to_num(task.labels(targets), nan=UNGRADABLE).astype(np.int8)
        self.rows: list[int] = table.frame.index.tolist()
        self.paths = self._read_paths()
        patient, split = (None if name == NONE else name for name in (layout.patient_ids, layout.split_column))
        self.patients = read_patients(table.column(patient), problems) if patient else None
        self.split = None
        if split:
            leaks = Problems(table.source) if stored else problems
            self.split = read_split(table.column(split), self.patients, leaks)
            if stored and leaks.found:
                self.cautions.append(
                    f"Patients that are in more than one of the run's splits, which flatters it: {len(leaks.found):,}."
                )
            self.notes += [] if stored else [f"The column '{split}' gave the split."]
        self.groups = Attribute(np.full(len(self.rows), -1), [], "")
        if layout.attribute:
            self.groups = read_crossed(table, layout.attribute, layout.unknown, problems, layout.known)
        self.reading = [describe_patients(patient, layout.patient_pattern), read_as]
        if not stored:
            logger.info(" ".join([*self.reading, *self.notes, *self.groups.remarks]))

    def _read_paths(self) -> list[Path]:
        images = self.table.column(self.layout.image_column)
        matches, first = matching_files(images, self.root), dict[Path, int]()
        for index, (cell, found) in enumerate(zip(images, matches, strict=True)):
            if len(found) > 1:
                folders = list(dict.fromkeys(path.parent for path in found))
                several = listing(folders if len(folders) > 1 else (path.suffix for path in found))
                lacking = "folder" if len(folders) > 1 else "extension"
                self.add_image_problem(index, f"several files have this name ({several}): add the {lacking}")
            elif cell and first.setdefault(found[0], index) != index:
                earlier = self.rows[first[found[0]]]
                self.problems.add(self.rows[index], f"{cell} is also in row {earlier}", "named twice", cell)
        return [one_of(found) for found in matches]

    def audit_options(self) -> dict[str, Any]:
        return self.layout.audit_options()

    def units(self) -> Units:
        layout = self.layout
        columns = layout.patient_ids, layout.eyes, layout.image_column
        return read_units(self.table, layout.unit, *columns, "eye_column", layout.fields)

    def people(self) -> np.ndarray:
        """Each row's patient, or its image where no column names patients."""
        return (self.table.column(self.layout.image_column) if self.patients is None else self.patients).to_numpy()

    def group_code(self, name: str) -> int:
        names = [group_key(known) for known in self.groups.names]
        if group_key(name) not in names:
            raise InputError(f"There is no group {name!r}. The groups are {listing(self.groups.names) or 'not named'}.")
        return names.index(group_key(name))

    def has_image(self, index: int) -> bool:
        """Whether the row names a file that exists. If not, the manifest is at fault, not the image."""
        return bool(self.table.column(self.layout.image_column).iloc[index]) and self.paths[index].exists()

    def add_image_problem(self, index: int, problem: str) -> None:
        cell = self.table.column(self.layout.image_column).iloc[index]
        if not cell:
            self.problems.add(self.rows[index], f"{self.layout.image_column} is empty")
            return
        if problem == "there is no such file" and not Path(cell).is_absolute():
            problem += f" in {self.root} (--dataset_dir names the folder where the paths start)"
        # A decoder's message may quote the path, which would stop rows with the same error being grouped.
        cause = problem.replace(str(self.root), "").replace(Path(cell.replace("\\", "/")).name, "")
        self.problems.add(self.rows[index], f"{cell}: {problem}", cause, cell)
