"""What `fas-monai monitor` compares a deployment with: moments of the validation data, and no value of one patient."""

from typing import Any

import numpy as np

from fas_monai.core.errors import Problems
from fas_monai.runs import TrainedModel
from fas_monai.stats.drift import Moments, log_odds, sketch
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.patients import read_patients
from fas_monai.tables.reading import read_table


def reference_of(trained: TrainedModel) -> dict[str, Any] | None:
    """The validation statistics for `monitor`. None under 30 patients, and without features if the run has none."""
    folder, column = trained.folder, trained.task.views[0].score
    if not folder.validation.exists():
        return None
    table = read_table(folder.validation, [column])
    table, problems = table.select(table.column(column) != ""), Problems(table.source)
    layout = trained.manifest().layout
    table = layout.with_patients(table)
    named = table.find(layout.patient_ids)
    patients = read_patients(table.column(named), problems).to_numpy() if named else None
    values = {"scores": log_odds(read_numbers(table.column(column), problems))}
    problems.raise_any()
    if folder.validation_features.exists() and len(rows := np.load(folder.validation_features)) == len(table.frame):
        values["features"] = sketch(rows)
    found = {name: moments.to_json() for name, part in values.items() if (moments := Moments.of(part, patients))}
    return {"source": "adaptation" if trained.record.adaptation else "validation", **found} if found else None
