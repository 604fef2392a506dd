"""`results.csv`, which only grows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fas_monai.deploy.edited import read_edited
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.model import ExportedModel
from fas_monai.errors import Problems
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.writing import write_csv

RESULTS = "results.csv"
_ROUNDING = 1e-4


class Row(NamedTuple):
    """`outputs` has the further columns of a model with several, as inference names them."""

    file: str
    sop_instance_uid: str
    eye: str
    probability: float | None
    decision: int | None
    status: str
    note: str
    patient_id: str
    study_uid: str
    date: str
    device: str
    outputs: dict[str, Any]

    def cells(self) -> dict[str, Any]:
        return dict(zip(_COLUMNS, self, strict=False)) | self.outputs


_COLUMNS = Row._fields[:-1]


def _outputs(instance: Instance, model: ExportedModel) -> dict[str, Any]:
    if (task := model.task).outputs == 1 and task.has_referral:
        return {}
    logits = np.full((1, task.outputs), np.nan) if instance.logits is None else instance.logits[None]
    cells = pd.DataFrame(task.columns(logits)).join(
        pd.DataFrame(task.decisions(logits, model.thresholds), dtype="Int8")
    )
    return {
        name: None if pd.isna(column[0]) else column.tolist()[0]
        for name, column in cells.items()
        if name not in _COLUMNS
    }


def rows_of(instance: Instance, model: ExportedModel) -> list[Row]:
    """A row for each of the image's files."""
    probability, (status, reason) = instance.probability, instance.verdict
    decision = None if probability is None else int(probability >= model.threshold)
    files = {name: str(header.get("SOPInstanceUID", "")) for name, header in instance.others.items()}
    files = {instance.file: instance.sop_instance_uid} | files
    shared = [f"{len(files)} files from {instance.file} on hold this one volume."] * (len(files) > 1)
    note = ". ".join(filter(None, [reason, " ".join([*instance.notes, *shared, *model.notes])]))
    result, outputs = (instance.eye, probability, decision, status, note), _outputs(instance, model)
    return [Row(name, uid, *result, *instance.origin, outputs) for name, uid in files.items()]


def read_results(path: Path) -> tuple[list[dict[str, Any]], list[float]]:
    """The rows with all their columns, and each one's probability, or -1."""
    if not path.exists():
        return [], []
    table = read_edited(path, _COLUMNS, ("file", "sop_instance_uid", "eye", "probability", "status"))
    scores = read_numbers(table.column("probability").replace("", "-1"), Problems(table.source))
    return table.frame.to_dict("records"), list(scores)


def _repeats(row: Row, last: dict[str, Any], score: float) -> bool:
    # A spreadsheet drops an id's leading zeros, and a row of format 1 may lack its patient.
    visit = last["study_uid"], last["patient_id"].lstrip("0")
    return (
        (last["status"], last["eye"]) == (row.status, row.eye)
        and visit in ((row.study_uid, row.patient_id.lstrip("0")), ("", ""))
        and abs(score - (-1 if row.probability is None else row.probability)) <= _ROUNDING
    )


def add_results(rows: Sequence[Row], path: Path) -> None:
    """Add each row unless it repeats its file's last. The table's rows stay, and any column that a user has added."""
    table, scores = read_results(path)
    last = {(own["file"], own["sop_instance_uid"]): (own, score) for own, score in zip(table, scores, strict=True)}
    count = len(table)
    for row in rows:
        key = row.file.strip(), row.sop_instance_uid
        if key not in last or not _repeats(row, *last[key]):
            table.append(row.cells())
            last[key] = table[-1], -1 if row.probability is None else row.probability
    if len(table) > count:
        write_csv(pd.DataFrame(table, dtype=object), path)
