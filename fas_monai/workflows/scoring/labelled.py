"""Labelled images for a trained model: their table read as the run's was, and the results that would flatter it."""

from dataclasses import replace
from typing import Any

import numpy as np

from fas_monai.core.errors import InputError, listing
from fas_monai.images.admission import SEEN, Verdict
from fas_monai.runs.predictor import Result
from fas_monai.runs.trained import TrainedModel
from fas_monai.tables.attributes import columns_of
from fas_monai.tables.manifest import Layout, Manifest
from fas_monai.tables.patients import patient_columns
from fas_monai.tables.reading import Table, column_key, read_table
from fas_monai.tables.status import SEEN_PATIENT
from fas_monai.tables.tasks import TASKS, Task
from fas_monai.training.settings.common import LabelledSettings

_COLUMNS = ("image_column", "label_column", "patient_column", "split_column", "eye_column")
_SEEN_PATIENT = Verdict("refused", SEEN_PATIENT)


def _with_the_pattern(
    taken: dict[str, Any], stored: dict[str, Any], flags: dict[str, Any], table: Table
) -> dict[str, Any]:
    """The run's `--patient_pattern` holds for its own table, and for another that has no patient column."""
    is_the_runs = not flags["manifest"] or str(flags["manifest"]) == stored["manifest"]
    if is_the_runs or not patient_columns(table, []):
        return taken | {"patient_pattern": stored["patient_pattern"]}
    return {key: value for key, value in taken.items() if key != "patient_column"}


def _of_the_run(stored: dict[str, Any], flags: dict[str, Any], table: Table) -> dict[str, Any]:
    """The run's settings that hold for this table: the names of columns that it has, and the values of its label."""
    keys = [key for key in _COLUMNS if stored[key] and (not flags["manifest"] or table.find(stored[key].split(",")[0]))]
    keys += [
        "attribute",
        "unknown",
        "known",
        "task",
        "unit",
        "fields",
        "finding",
        *["levels"] * (not flags.get("task")),
    ]
    label = stored["label_column"] or "label"
    has_same_label = ("label_column" in keys or table.find(label)) and flags["label_column"] in (None, label)
    if has_same_label and not flags["positive"]:
        keys += ["positive", "negative", "ungradable"]
    taken = {key: stored[key] for key in keys if stored.get(key) and not flags.get(key)}
    if flags["patient_pattern"] or flags["patient_column"]:
        taken.pop("patient_column", None)
    elif stored.get("patient_pattern"):
        taken = _with_the_pattern(taken, stored, flags, table)
    refer = [name for name in stored.get("refer", ()) if table.find(name) and not flags.get("task")]
    if stored["task"] == "findings":
        labelled = [column_key(name) for name in (flags["label_column"] or label).split(",")]
        refer = [name for name in refer if column_key(name) in labelled]
    return taken | {"refer": refer}


def _check_views(model: Task, labelled: Task) -> None:
    """Refuse labels that are for another task than the model's."""
    if model.is_ordered and labelled.is_ordered and labelled.main_view.output != model.main_view.output:
        raise InputError(f"This model refers {model.main_view.name}. For another rule, pass --task binary as well.")
    known = {column_key(view.score) for view in model.views}
    if strangers := [view.name for view in labelled.views if column_key(view.score) not in known]:
        raise InputError(f"The model does not predict {listing(strangers)}. Its findings are {listing(model.levels)}.")


def read_labelled(
    trained: TrainedModel, settings: LabelledSettings, needs_attributes: bool = True, trains: bool = False
) -> Manifest:
    """The table of `--manifest`, or else the run's own. A flag that is not given keeps the run's value.

    Without `needs_attributes`, those of the run's attributes that the table lacks are left out.
    """
    flags, stored, task = settings.model_dump(), trained.settings, trained.task
    if flags.get("task") and not TASKS[task.name].has_referral:
        raise InputError(f"--task binary is for a model of grades, and this one predicts {task.name}.")
    root = settings.dataset_dir or (settings.manifest.parent if settings.manifest else trained.image_root())
    names = [name for key in _COLUMNS for name in (flags[key], stored[key], key.removesuffix("_column")) if name]
    parts = [part for name in names for part in (name, *name.split(","))]
    table = read_table(
        settings.manifest or trained.folder.split, parts, encoding=settings.encoding if settings.manifest else None
    )
    layout = replace(Layout.of(flags, trained.kind.has_eyes), **_of_the_run(stored, flags, table))
    if not needs_attributes and not settings.attribute:
        has = [
            spec
            for spec in layout.attribute
            if all(any(map(table.find, columns_of([part]))) for part in spec.split("+"))
        ]
        layout = replace(layout, attribute=has)
    if layout.task == task.name and task.is_ordered and not layout.positive:
        layout = replace(layout, positive=stored["positive"])
    manifest = Manifest(table, layout, root, stored=not settings.manifest, trains=trains)
    _check_views(task, manifest.task)
    return manifest


def check_images(manifest: Manifest, indices: np.ndarray) -> None:
    """Raises one error with these rows' missing files, and with the manifest's other problems."""
    for index in (index for index in indices.tolist() if not manifest.has_image(index)):
        manifest.add_image_problem(index, "there is no such file")
    manifest.problems.raise_any()


def _seen_patients(trained: TrainedModel, manifest: Manifest, indices: np.ndarray) -> tuple[np.ndarray, bool]:
    """Which rows have the id of a patient whom the model knows, and whether the two tables share a folder of images."""
    none = np.zeros(len(indices), bool), False
    if manifest.patients is None or trained.record.export or not trained.folder.split.exists():
        return none
    training = trained.manifest()
    if training.patients is None:
        return none
    known = training.patients[training.split != "test"].str.casefold()
    folders = {manifest.paths[index].parent for index in indices} & {path.parent for path in training.paths}
    return manifest.patients.iloc[indices].str.casefold().isin(known).to_numpy(), bool(folders)


def without_seen(
    trained: TrainedModel, manifest: Manifest, indices: np.ndarray, results: list[Result], keep: bool = False
) -> tuple[list[Result], list[str]]:
    """These rows' results without those of images and patients that the model knows, and any cautions.

    With `keep`, the user has asked for training images, and gets their results.
    """
    known, caution = trained.seen_contents
    copies = np.array([any(content in known for content in result.contents) for result in results])
    cautions = [caution] * bool(caution)
    if copies.any() and keep:
        return results, [f"The model was trained or tuned on {copies.sum():,} of these images, which flatters it."]
    patients, shares_a_folder = _seen_patients(trained, manifest, indices)
    if known.salt:  # An export holds no ids, so only a known image can tell its patient.
        patients = patients | np.isin(people := manifest.people()[indices], people[copies])
    # Another site may number its patients alike. Ids are compared only if the tables share an image or a folder.
    is_one_source = shares_a_folder or copies.any()
    if count := np.count_nonzero(patients & ~copies):
        cautions.append(
            f"Other images of patients whom the model was trained or tuned on, which are left out: {count:,}."
            if is_one_source
            else f"Rows with the id of a training patient: {count:,}. If they are the same people, the metrics are "
            "too high."
        )
    left_out = [
        SEEN if copy else _SEEN_PATIENT if is_seen_patient and is_one_source else None
        for copy, is_seen_patient in zip(copies, patients, strict=True)
    ]
    return [Result(why) if why else result for result, why in zip(results, left_out, strict=True)], cautions
