"""The rows of `results.csv`."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fas_monai.deploy.ledger import Ledger
from fas_monai.deploy.origin import on_one_line, received_name, text_of
from fas_monai.deploy.tables import RESULTS
from fas_monai.runs.group_thresholds import GROUP_COLUMN, shown
from fas_monai.tables.tasks import threshold_column

if TYPE_CHECKING:
    from fas_monai.deploy.instances import Instance
    from fas_monai.deploy.model import ExportedModel

Row = dict[str, Any]

COLUMNS = (
    *("file", "sop_instance_uid", "eye", "probability", "decision", "status", "note"),
    *("patient_id", "study_uid", "date", "device", "model", "threshold"),
)
_ROUNDING = 1e-4


def _outputs(instance: "Instance", model: "ExportedModel") -> Row:
    """The model's columns, under the names that inference gives them, and the threshold of each decision."""
    logits = np.full((1, model.task.outputs), np.nan) if instance.logits is None else instance.logits[None]
    rule = model.rule.of_group(instance.group)
    cells = pd.DataFrame(rule.columns(logits))
    row = {name: None if pd.isna(column[0]) else column.tolist()[0] for name, column in cells.items()}
    row |= {threshold_column(view): float(rule.thresholds[view.output]) for view in rule.views_with_threshold}
    return row | ({GROUP_COLUMN: shown(instance.group)} if model.rule.by else {})


def rows_of(instance: "Instance", model: "ExportedModel") -> list[Row]:
    """A row for each of the image's files."""
    (status, reason), origin, described = instance.verdict, instance.origin, model.description
    files = {instance.file: instance.sop_instance_uid}
    files |= {name: text_of(header, "SOPInstanceUID") for name, header in instance.others.items()}
    shared = [f"{len(files)} files from {instance.file} on hold this one volume."] * (len(files) > 1)
    remarks = " ".join(filter(None, [*instance.notes, instance.ledger_note, *shared, *described.notes]))
    result = dict.fromkeys(COLUMNS) | _outputs(instance, model)
    result |= {"eye": instance.eye, "probability": instance.probability, "decision": instance.decision}
    result |= {"status": status, "note": on_one_line(". ".join(filter(None, [reason, remarks])))}
    result |= {"patient_id": origin.patient, "study_uid": origin.study, "date": origin.date, "device": origin.device}
    result |= {"model": described.label}
    if not described.has_eyes:
        del result["eye"]
    if described.threshold_chosen_on:
        result["threshold_chosen_on"] = described.threshold_chosen_on
        result |= instance.volume_cells
    return [result | {"file": on_one_line(name).strip(), "sop_instance_uid": uid} for name, uid in files.items()]


def _repeats(row: Row, old: Row) -> bool:
    return (
        all(old.get(name) == row.get(name) for name in ("status", "eye", "decision", "model", "threshold"))
        and old.get(GROUP_COLUMN) == row.get(GROUP_COLUMN)
        and old["study_uid"] in (row["study_uid"], "")  # A row of format 1 may lack it.
        and abs((old["probability"] or 0) - (row["probability"] or 0)) <= _ROUNDING
    )


def add_result(ledger: Ledger, row: Row, is_new: bool) -> None:
    """Add a row if the ledger took its image as new or corrected, or if it differs from the last one of its file.

    An image from the network has no file of its own, so it shares its row with a file that holds it.
    """
    subject = row["sop_instance_uid"] or row["file"]
    known, received = {} if is_new else ledger.rows_about(RESULTS, subject), received_name(row["sop_instance_uid"])
    same = [number for number, old in known.items() if _repeats(row, old)]
    of_file = [number for number, old in known.items() if old["file"] == row["file"]]
    if same and (row["file"] == received or (of_file and of_file[-1] in same)):
        return
    unnamed = next((number for number in reversed(same) if known[number]["file"] == received and not of_file), None)
    ledger.put_row(RESULTS, subject, known[unnamed] | {"file": row["file"]} if unnamed else row, unnamed)
