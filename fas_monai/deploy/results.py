"""`results.csv`, which only grows."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fas_monai.deploy.edited import read_edited
from fas_monai.deploy.instances import Instance
from fas_monai.deploy.model import ExportedModel
from fas_monai.deploy.origin import received_name
from fas_monai.errors import Problems
from fas_monai.tables.columns import read_numbers
from fas_monai.tables.writing import write_csv

RESULTS = "results.csv"
_ROUNDING = 1e-4


class Row(NamedTuple):
    """`outputs` has the further columns of a model with several, as inference names them. `news` is the image's."""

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
    news: str | None

    def cells(self) -> dict[str, Any]:
        return dict(zip(_COLUMNS, self, strict=False)) | self.outputs


_COLUMNS = Row._fields[:-2]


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
    note = ". ".join(
        filter(None, [reason, " ".join([*instance.notes, *filter(None, [instance.news]), *shared, *model.notes])])
    )
    result, outputs = (instance.eye, probability, decision, status, note), _outputs(instance, model)
    return [Row(name, uid, *result, *instance.origin[:4], outputs, instance.news) for name, uid in files.items()]


def read_results(path: Path) -> tuple[list[dict[str, Any]], list[float]]:
    """The rows with all their columns, and each one's probability, or -1."""
    if not path.exists():
        return [], []
    table = read_edited(path, _COLUMNS, ("file", "sop_instance_uid", "eye", "probability", "status"))
    scores = read_numbers(table.column("probability").replace("", "-1"), Problems(table.source))
    return table.frame.to_dict("records"), list(scores)


def _repeats(row: Row, old: dict[str, Any], score: float) -> bool:
    # A spreadsheet changes ids and dates, so only the ledger can tell that one was corrected.
    if row.news is not None:
        is_other = old["study_uid"] and old["patient_id"].lstrip("0") != row.patient_id.lstrip("0")
        if is_other or row.news not in old["note"]:
            return False
    return (
        (old["status"], old["eye"]) == (row.status, row.eye)
        and old["study_uid"] in (row.study_uid, "")  # A row of format 1 may lack it.
        and abs(score - (-1 if row.probability is None else row.probability)) <= _ROUNDING
    )


def add_results(rows: Sequence[Row], path: Path) -> None:
    """Add each row that says something new of its file. The table's rows stay, and any column that a user has added.

    An image from the network has no file of its own, so it shares its row with a file that holds it.
    """
    (table, scores), has_changed = read_results(path), False
    places: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, own in enumerate(table):
        places[own["sop_instance_uid"]][own["file"]].append(place)
    for row in rows:
        files, file = places[row.sop_instance_uid], row.file.strip()
        received = f"{received_name(row.sop_instance_uid)}.dcm"
        if file == received:
            known = [place for own in files.values() for place in own]
        else:  # News is in the table already only if a stop came just after that was written.
            known = (files[file][-1:] if row.news is None else files[file]) or files[received]
        same = next((place for place in reversed(known) if _repeats(row, table[place], scores[place])), None)
        if same is None:
            files[file].append(len(table))
            table.append(row.cells())
            scores.append(-1 if row.probability is None else row.probability)
            has_changed = True
        elif file != received and same in files[received]:
            files[received].remove(same)
            files[file].append(same)
            table[same]["file"], has_changed = row.file, True
    if has_changed:
        write_csv(pd.DataFrame(table, dtype=object), path)
